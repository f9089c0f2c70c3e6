//! The operators of classical models, apart from their trees.

use tindra_ir::op::{FeatureOp, MapOp, Ngrams};

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::operators::MICROSOFT;
use crate::proto::ML;

pub fn spell<'a>(n: &IrNode<'a>, op: &FeatureOp) -> Result<Draft<'a>> {
    Ok(match op {
        FeatureOp::Lookup(lookup) => {
            let count = lookup.keys().len();
            n.pass("LabelEncoder")
                .of(ML)
                .tensor("keys_tensor", lookup.keys())
                .counts("values_int64s", &Vec::from_iter(0..count))
                .count("default_int64", count)
        }
        FeatureOp::CountNgrams(ngrams) => count_ngrams(n, ngrams),
        FeatureOp::Hash { seed } => n
            .pass("MurmurHash3")
            .of(MICROSOFT)
            .int("seed", (*seed).into()),
        FeatureOp::Couple => n.pass("CoupleProbabilities").private(),
        other => return Err(unknown(other)),
    })
}

pub fn spell_map<'a>(n: &IrNode<'a>, op: &MapOp) -> Result<Draft<'a>> {
    Ok(match op {
        MapOp::Zip(keys) => match keys.strings() {
            Ok(strings) => n
                .pass("ZipMap")
                .of(ML)
                .texts("classlabels_strings", strings),
            Err(_) => n
                .pass("ZipMap")
                .of(ML)
                .ints("classlabels_int64s", keys.as_slice()?),
        },
        MapOp::Entries => n.pass("MapEntries").private(),
        other => return Err(unknown(other)),
    })
}

fn count_ngrams<'a>(n: &IrNode<'a>, ngrams: &Ngrams) -> Draft<'a> {
    let mut grams = ngrams.grams().to_vec();
    grams.sort_by_key(|(items, _)| items.len());
    // The last column sets the result's width. An n-gram that is too long to count fills it.
    let longest = grams.last().map_or(1, |(items, _)| items.len());
    grams.push((vec![0; longest + 1], ngrams.columns().saturating_sub(1)));

    let (mut pool, mut starts) = (Vec::<i64>::new(), Vec::new());
    for (items, _) in &grams {
        starts.resize(items.len(), pool.len());
        pool.extend(items);
    }
    n.pass("TfIdfVectorizer")
        .text("mode", "TF")
        .count("min_gram_length", 1)
        .count("max_gram_length", longest)
        .count("max_skip_count", ngrams.max_skip_count())
        .ints("pool_int64s", &pool)
        .counts("ngram_counts", &starts)
        .counts(
            "ngram_indexes",
            &Vec::from_iter(grams.iter().map(|&(_, column)| column)),
        )
}
