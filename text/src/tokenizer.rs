//! From texts to tokens.

use std::path::Path;

use tokenizers::models::bpe::BPE;
use tokenizers::normalizers::{Lowercase, NormalizerWrapper, Sequence};
use tokenizers::{
    DecoderWrapper, Encoding, PostProcessor, PostProcessorWrapper, PreTokenizerWrapper,
    TokenizerImpl, TruncationDirection,
};

use crate::folder::{self, Folder};
use crate::{Error, Result, TextOptions, Truncation};

/// Tokenizing takes about a hundred bytes of memory for each byte, and a second for each megabyte.
const LONGEST_TEXT: usize = 1 << 20;

/// Texts as tokens, ready for the model that tokenized them.
#[derive(Clone, Debug)]
pub struct Tokenized {
    pub(crate) texts: Vec<Tokens>,
    /// How many tokens at the start of each are not pooled.
    pub(crate) unpooled: usize,
    pub(crate) options: TextOptions,
}

/// One text, or one pair.
#[derive(Clone, Debug)]
pub(crate) struct Tokens {
    pub(crate) ids: Vec<u32>,
    /// Which text of a pair each belongs to.
    pub(crate) type_ids: Vec<u32>,
}

impl Tokenized {
    /// The tokens of all texts together, special ones included.
    pub fn token_count(&self) -> usize {
        self.texts.iter().map(|text| text.ids.len()).sum()
    }
}

pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// With the special tokens.
    pub(crate) max_length: usize,
    pub(crate) pad_id: u32,
}

type BytePairTokenizer = TokenizerImpl<
    BPE,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

pub(crate) fn read_tokenizer(path: &Path) -> Result<tokenizers::Tokenizer> {
    let text = folder::read(path)?.ok_or_else(|| Error::file(path, "does not exist"))?;
    // The library panics on some damaged files.
    let parsed = std::panic::catch_unwind(|| {
        // To find out the kind of model, the library copies the vocabulary twice. Decoders' are
        // large, and nearly all of one kind.
        let usual = serde_json::from_str::<BytePairTokenizer>(&text);
        usual.map(Into::into).or_else(|_| text.parse())
    });
    let parsed = parsed.unwrap_or_else(|_| Err("its settings are inconsistent".into()));
    parsed.map_err(|error| Error::file(path, format!("is not a tokenizer: {error}")))
}

pub(crate) fn check_length(bytes: usize) -> Result<()> {
    if bytes > LONGEST_TEXT {
        return Err(Error::Input(format!(
            "a text has {bytes} bytes, but the limit is {LONGEST_TEXT}"
        )));
    }
    Ok(())
}

pub(crate) fn cannot_tokenize(error: tokenizers::Error) -> Error {
    Error::Input(format!("a text cannot be tokenized: {error}"))
}

impl Tokenizer {
    /// `model_length` is the only length that the model takes, if it has one.
    pub(crate) fn load(folder: &Folder, model_length: Option<usize>) -> Result<Self> {
        let path = folder.path.join("tokenizer.json");
        let damaged = |error| Error::file(&path, format!("is not a tokenizer: {error}"));
        let mut inner = read_tokenizer(&path)?;

        // The file's own length and padding are left over from training. MiniLM's pads to 128
        // tokens, although the model is meant for 256.
        let trained_length = inner.get_truncation().map(|params| params.max_length);
        let named_pad = folder
            .pad_token
            .as_ref()
            .and_then(|pad| inner.token_to_id(pad));
        let pad_id = named_pad.or(inner.get_padding().map(|params| params.pad_id));
        inner.with_padding(None);
        inner.with_truncation(None).map_err(damaged)?;
        if let (Some(NormalizerWrapper::BertNormalizer(own)), Some(lowercase)) =
            (inner.get_normalizer(), folder.tokenizer_lowercases)
        {
            let mut amended = *own;
            amended.lowercase = lowercase;
            inner.with_normalizer(Some(amended)).map_err(damaged)?;
        }
        if folder.lowercases {
            let mut steps = vec![Lowercase.into()];
            steps.extend(inner.get_normalizer().cloned());
            inner
                .with_normalizer(Some(Sequence::new(steps)))
                .map_err(damaged)?;
        }

        let lengths = [folder.max_length.or(trained_length), model_length];
        let Some(max_length) = lengths.into_iter().flatten().min() else {
            let problem = "does not say how many tokens the model takes; \
                set max_seq_length in sentence_bert_config.json";
            return Err(Error::file(&folder.path, problem));
        };
        let tokenizer = Self {
            inner,
            max_length,
            pad_id: pad_id.unwrap_or(0),
        };
        if tokenizer.room(true) < 2 {
            let problem = format!("allows {max_length} tokens, which leaves no room for text");
            return Err(Error::file(&folder.path, problem));
        }
        Ok(tokenizer)
    }

    /// How many tokens fit beside the special ones.
    fn room(&self, is_pair: bool) -> usize {
        let processor = self.inner.get_post_processor();
        let special = processor.map_or(0, |processor| processor.added_tokens(is_pair));
        self.max_length.saturating_sub(special)
    }

    /// A text's own tokens, without special ones.
    fn split(&self, text: &str) -> Result<Encoding> {
        check_length(text.len())?;
        self.inner.encode_fast(text, false).map_err(cannot_tokenize)
    }

    fn refuse_excess(&self, length: usize, is_pair: bool, truncation: Truncation) -> Result<()> {
        let excess = length.saturating_sub(self.room(is_pair));
        if excess > 0 && truncation == Truncation::Refuse {
            return Err(Error::Input(format!(
                "a text has {} tokens, but the model takes {}; shorten it or allow truncation",
                self.max_length + excess,
                self.max_length
            )));
        }
        Ok(())
    }

    fn add_special_tokens(&self, first: Encoding, second: Option<Encoding>) -> Result<Tokens> {
        let whole = self.inner.post_process(first, second, true);
        let whole = whole.map_err(cannot_tokenize)?;
        if whole.is_empty() {
            return Err(Error::Input("a text has no tokens".to_owned()));
        }
        Ok(Tokens {
            ids: whole.get_ids().to_vec(),
            type_ids: whole.get_type_ids().to_vec(),
        })
    }

    pub(crate) fn single(&self, text: &str, truncation: Truncation) -> Result<Tokens> {
        let text = self.split(text)?;
        self.refuse_excess(text.len(), false, truncation)?;
        self.add_special_tokens(cut(text, self.room(false), truncation), None)
    }

    /// Pairs `first` with each of `seconds`. The longer text of a pair loses its tokens first.
    pub(crate) fn pairs(
        &self,
        first: &str,
        seconds: &[impl AsRef<str>],
        truncation: Truncation,
    ) -> Result<Vec<Tokens>> {
        let room = self.room(true);
        let first = self.split(first)?;
        let first_length = first.len();
        let first = cut(first, room, truncation);
        let pair = |second: &str| {
            let mut second = self.split(second)?;
            second.set_type_ids(vec![1; second.len()]);
            self.refuse_excess(first_length + second.len(), true, truncation)?;
            let shorter = first_length.min(second.len()).min(room / 2);
            let (first_room, second_room) = if first_length > second.len() {
                (room - shorter, shorter)
            } else {
                (shorter, room - shorter)
            };
            let first = cut(first.clone(), first_room, truncation);
            self.add_special_tokens(first, Some(cut(second, second_room, truncation)))
        };
        seconds.iter().map(|text| pair(text.as_ref())).collect()
    }

    /// How many tokens a prompt takes at the start of a text.
    pub(crate) fn prompt_length(&self, prompt: &str) -> Result<usize> {
        let encoding = self.inner.encode_fast(prompt, true);
        let encoding = encoding.map_err(cannot_tokenize)?;
        let ends_specially = encoding.get_special_tokens_mask().last() == Some(&1);
        Ok(encoding.len() - usize::from(ends_specially))
    }

    /// Takes ids that a caller has made, if they look like this tokenizer's own.
    pub(crate) fn adopt(&self, ids: &[u32]) -> Result<Tokens> {
        let sample = self.inner.encode_fast("a", true).map_err(cannot_tokenize)?;
        let pieces = || {
            sample
                .get_ids()
                .iter()
                .zip(sample.get_special_tokens_mask())
        };
        let is_special = |&(_, &special): &(&u32, &u32)| special == 1;
        let opening: Vec<u32> = pieces().take_while(is_special).map(|(&id, _)| id).collect();
        let closing = pieces().next_back().filter(is_special).map(|(id, _)| id);
        // Without special tokens there is no telling our ids from another vocabulary's.
        let is_marked = (!opening.is_empty() || closing.is_some())
            && ids.starts_with(&opening)
            && closing.is_none_or(|id| ids.last() == Some(id));
        if !is_marked || ids.iter().any(|&id| self.inner.id_to_token(id).is_none()) {
            let problem = "the token ids are not this model's own, with its special tokens; send \
                text instead, which in LangChain takes check_embedding_ctx_length=False";
            return Err(Error::Input(problem.to_owned()));
        }
        if ids.len() > self.max_length {
            return Err(Error::Input(format!(
                "there are {} token ids, but the model takes {}",
                ids.len(),
                self.max_length
            )));
        }
        Ok(Tokens {
            ids: ids.to_vec(),
            type_ids: vec![0; ids.len()],
        })
    }
}

/// Keeps at most `length` tokens.
fn cut(mut text: Encoding, length: usize, truncation: Truncation) -> Encoding {
    let direction = match truncation {
        Truncation::Left => TruncationDirection::Left,
        Truncation::Right | Truncation::Refuse => TruncationDirection::Right,
    };
    text.truncate(length, 0, direction);
    // The library would pair each piece that was cut off with each of the other text's.
    text.take_overflowing();
    text
}
