//! A decoder's tokenizer.

use std::path::Path;

use tokenizers::{OffsetReferential, OffsetType, Tokenizer};

use super::settings::Settings;
use crate::tokenizer::{cannot_tokenize, check_length, read_tokenizer};
use crate::{Error, Result};

pub(super) struct Vocabulary {
    pub(super) tokenizer: Tokenizer,
    /// The tokens that end an answer.
    pub(super) end_tokens: Vec<u32>,
}

impl Vocabulary {
    pub(super) fn load(folder: &Path, settings: &Settings) -> Result<Self> {
        let mut tokenizer = read_tokenizer(&folder.join("tokenizer.json"))?;
        // The file's own length and padding are left over from training.
        tokenizer.with_padding(None);
        tokenizer.with_truncation(None).map_err(cannot_tokenize)?;

        let named_end = settings.named_tokens.get("eos_token");
        let mut end_tokens = settings.end_tokens.clone();
        end_tokens.extend(named_end.and_then(|text| tokenizer.token_to_id(text)));
        end_tokens.retain(|&token| tokenizer.id_to_token(token).is_some());
        Ok(Self {
            tokenizer,
            end_tokens,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.tokenizer.get_vocab_size(true)
    }

    /// `is_whole` adds the tokens that the tokenizer puts around a text.
    pub(super) fn encode(&self, text: &str, is_whole: bool) -> Result<Vec<u32>> {
        check_length(text.len())?;
        let encoding = self.tokenizer.encode_fast(text, is_whole);
        Ok(encoding.map_err(cannot_tokenize)?.get_ids().to_vec())
    }

    /// For the rest of a text. Some tokenizers put a space before a whole one.
    pub(super) fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        let after_line_end = self.encode(&format!("\n{text}"), false)?;
        match after_line_end.strip_prefix(&self.encode("\n", false)?[..]) {
            Some(tokens) => Ok(tokens.to_vec()),
            None => self.encode(text, false),
        }
    }

    /// The special token with this text.
    pub(super) fn special_token(&self, text: &str) -> Option<u32> {
        let is_special = self.tokenizer.get_added_vocabulary().is_special_token(text);
        self.tokenizer.token_to_id(text).filter(|_| is_special)
    }

    /// Special tokens have no text.
    pub(super) fn decode(&self, tokens: &[u32]) -> Result<String> {
        let cannot = |error| Error::Unsuitable(format!("gave tokens without a text: {error}"));
        self.tokenizer.decode(tokens, true).map_err(cannot)
    }

    /// Each added token that a text would be read to have, with its bytes in the text.
    pub(super) fn added_tokens_in(&self, text: &str) -> Vec<(u32, (usize, usize))> {
        let added = self.tokenizer.get_added_vocabulary();
        let parts = added.extract_and_normalize(self.tokenizer.get_normalizer(), text);
        let parts = parts.get_splits(OffsetReferential::Original, OffsetType::Byte);
        let found = parts.into_iter();
        found
            .filter_map(|(_, range, tokens)| Some((tokens.as_ref()?.first()?.id, range)))
            .collect()
    }
}
