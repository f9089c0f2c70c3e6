//! Operators on strings and their tokens.

use std::collections::HashMap;

use tindra_ir::op::{FeatureOp, Ngrams, Pattern, TextOp, TokenRule, Tokenizer};
use tindra_ir::{DType, Op, Tensor};

use super::ml::encoders::look_up;
use super::{Operator, many, microsoft, one};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    one("MurmurHash3", "positive seed", |n| {
        let seed = n.int("seed").unwrap_or(0) as u32;
        let hashes = n.pass(Op::Feature(FeatureOp::Hash { seed }))?;
        Ok(if n.flag("positive", true) {
            hashes
        } else {
            hashes.cast(DType::I32)
        })
    })
    .of(microsoft::DOMAIN),
    one("RegexFullMatch", "pattern", |n| {
        let pattern = Pattern::new(&n.required("pattern", Node::text))?;
        n.pass(Op::Text(TextOp::Matches(pattern)))
    }),
    one("StringConcat", "", |n| n.pass(Op::Text(TextOp::Concat))),
    one(
        "StringNormalizer",
        "case_change_action is_case_sensitive locale stopwords",
        normalize,
    )
    .but("no Turkish or Azerbaijani `locale`"),
    many("StringSplit", "delimiter maxsplit", |n| {
        let split = TextOp::Split {
            delimiter: n.text("delimiter").unwrap_or_default(),
            max_splits: n
                .int("maxsplit")
                .and_then(|most| most.try_into().ok())
                .unwrap_or(usize::MAX),
        };
        Ok(n.first_input().results(Op::Text(split)))
    }),
    one(
        "TfIdfVectorizer",
        "max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes \
         pool_int64s pool_strings weights",
        vectorize,
    ),
    one(
        "Tokenizer",
        "mark mincharnum pad_value separators tokenexp",
        tokenize,
    )
    .of(microsoft::DOMAIN),
];

fn normalize<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    // Only these languages give any character another case than all others do.
    let locale = n.text("locale").unwrap_or_default();
    let language = locale
        .split(['_', '-', '.'])
        .next()
        .unwrap_or_default()
        .to_lowercase();
    if ["tr", "az", "turkish"].contains(&&*language) {
        return Err(unsupported!("locale {locale:?}"));
    }

    let mut x = n.first_input();
    let is_case_sensitive = n.flag("is_case_sensitive", false);
    if let Some(stopwords) = n.strings("stopwords")?.filter(|list| !list.is_empty()) {
        x = without_stopwords(n, x, stopwords, is_case_sensitive)?;
    }
    let changes = [
        ("NONE", None),
        ("LOWER", Some(TextOp::Lowercase)),
        ("UPPER", Some(TextOp::Uppercase)),
    ];
    Ok(n.choice("case_change_action", &changes)?
        .map_or(x, |change| x.apply(Op::Text(change), &[])))
}

/// `x` is a vector, or one row. If nothing is left of it, the result is one empty string.
fn without_stopwords<'a>(
    n: &Node<'_, 'a>,
    x: Term<'a>,
    mut stopwords: Tensor,
    is_case_sensitive: bool,
) -> Result<Term<'a>> {
    let words = x.reshape(list![x.size(-1)]);
    let mut compared = words;
    if !is_case_sensitive {
        let lower =
            |word: &str| String::from_iter(word.chars().filter_map(|c| c.to_lowercase().next()));
        let lowered = Vec::from_iter(stopwords.strings()?.map(lower));
        stopwords = Tensor::from_strings(&[lowered.len()], lowered)?;
        compared = words.apply(Op::Text(TextOp::Lowercase), &[]);
    }
    let count = stopwords.len() as i64;
    let positions = look_up(compared, stopwords)?
        .equals(count)
        .apply(Op::NonZero, &[])
        .squeeze(&[0]);
    let padded = n.concat(&[words.gather(positions, 0), words.zeros(list![1])], 0);
    let kept = padded.slice(0, 0, positions.size(0).max(1));
    Ok(if x.known_rank()? == 1 {
        kept
    } else {
        kept.unsqueeze(&[0])
    })
}

fn tokenize<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let separators = n.texts("separators").unwrap_or_default();
    let rule = match (
        &separators[..],
        n.text("tokenexp").filter(|pattern| !pattern.is_empty()),
    ) {
        ([], None) | ([_, ..], Some(_)) => {
            return Err(invalid!("it needs either separators or a tokenexp"));
        }
        ([], Some(pattern)) if pattern != "." => TokenRule::Matching(Pattern::new(&pattern)?),
        ([], Some(_)) => TokenRule::Characters,
        ([only], None) if only.is_empty() => TokenRule::Characters,
        (several, None) => TokenRule::Between(
            several
                .iter()
                .map(|x| Pattern::new(x))
                .collect::<Result<_, _>>()?,
        ),
    };
    let mut tokenizer = Tokenizer::new(rule);
    tokenizer.shortest = n.required("mincharnum", Node::count);
    tokenizer.marks_ends = n.flag("mark", false);
    tokenizer.padding = n.required("pad_value", Node::text);
    n.pass(Op::Text(TextOp::Tokenize(tokenizer)))
}

/// The input and the pool of n-grams, as integers.
fn numbered<'a>(n: &Node<'_, 'a>) -> Result<(Term<'a>, Vec<i64>)> {
    let x = n.first_input();
    let ints = n.ints("pool_int64s").unwrap_or_default();
    let Some(pool) = n.strings("pool_strings")?.filter(|pool| !pool.is_empty()) else {
        ensure!(x.dtype().is_integer(), "it has no pool of {}", x.dtype());
        return Ok((x.cast(DType::I64), ints.to_vec()));
    };
    let (mut words, mut numbers) = (Vec::new(), HashMap::new());
    let number = |word| {
        *numbers.entry(word).or_insert_with(|| {
            words.push(word);
            words.len() as i64 - 1
        })
    };
    let items = pool.strings()?.map(number).collect();
    Ok((
        look_up(x, Tensor::from_strings(&[words.len()], words)?)?,
        items,
    ))
}

fn vectorize<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (ids, pool) = numbered(n)?;
    let columns = n.required("ngram_indexes", Node::counts);
    let lengths =
        n.required("min_gram_length", Node::count)..=n.required("max_gram_length", Node::count);

    // The pool has all unigrams, then all bigrams, and so on. `ngram_counts` says where each start.
    let mut bounds = n.required("ngram_counts", Node::counts);
    bounds.push(pool.len());
    let mut grams = Vec::new();
    for (length, bounds) in (1..).zip(bounds.windows(2)) {
        let items = pool
            .get(bounds[0]..bounds[1])
            .filter(|items| items.len().is_multiple_of(length));
        grams.extend(
            items
                .ok_or_else(|| invalid!("ngram_counts does not suit the pool"))?
                .chunks(length),
        );
    }
    ensure!(
        grams.len() == columns.len(),
        "there are {} ngram_indexes for {} n-grams",
        columns.len(),
        grams.len()
    );
    let counted = grams
        .iter()
        .zip(&columns)
        .filter(|(gram, _)| lengths.contains(&gram.len()));
    let counted = counted
        .map(|(gram, &column)| (gram.to_vec(), column))
        .collect();
    let width = columns
        .iter()
        .max()
        .map_or(0, |last| last.saturating_add(1));
    let ngrams = Ngrams::new(counted, width, n.required("max_skip_count", Node::count))?;

    let is_vector = ids.known_rank()? == 1;
    let rows = if is_vector { ids.unsqueeze(&[0]) } else { ids };
    let counts = rows.apply(Op::Feature(FeatureOp::CountNgrams(ngrams)), &[]);
    let weights = n.floats("weights").filter(|weights| !weights.is_empty());
    let weigh = |x: Term<'a>| {
        let Some(weights) = weights else { return x };
        let scatter = Op::ScatterElements {
            axis: 0,
            combine: None,
        };
        let places = n.constant(Tensor::vector(
            columns.iter().map(|&column| column as i64).collect(),
        ));
        x * x.zeros(list![width as i64]).apply(
            scatter,
            &[places, n.constant(Tensor::vector(weights.to_vec()))],
        )
    };
    let result = match n.required("mode", Node::text).as_str() {
        "TF" => counts,
        "IDF" => weigh(counts.min(1.0)),
        "TFIDF" => weigh(counts),
        other => return Err(unsupported!("mode {other:?}")),
    };
    Ok(if is_vector {
        result.squeeze(&[0])
    } else {
        result
    })
}
