//! Turns an answer's tokens into text as they come. Text is held back until it is certain.

use std::char::REPLACEMENT_CHARACTER;

use super::vocabulary::Vocabulary;
use crate::Result;

/// Holds back tokens that end within a character.
pub(super) struct Detokenizer {
    /// The tokens that were written last, and then those that are held. A token's text depends on
    /// what comes before it: at the start of a text, some tokenizers drop a space.
    tokens: Vec<u32>,
    written: usize,
}

impl Detokenizer {
    pub(super) fn new(prompt: &[u32], vocabulary: &Vocabulary) -> Result<Self> {
        let mut tokens = Vec::from_iter(prompt.last().copied());
        if vocabulary.decode(&tokens)?.contains(REPLACEMENT_CHARACTER) {
            tokens.clear();
        }
        Ok(Self {
            written: tokens.len(),
            tokens,
        })
    }

    pub(super) fn push(&mut self, token: u32, vocabulary: &Vocabulary) -> Result<String> {
        self.tokens.push(token);
        let text = self.held(vocabulary)?;
        if text.is_empty() || text.ends_with(REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.tokens.drain(..self.written);
        self.written = self.tokens.len();
        Ok(text)
    }

    /// What is held at the end, without the character that was never completed.
    pub(super) fn rest(&self, vocabulary: &Vocabulary) -> Result<String> {
        Ok(self
            .held(vocabulary)?
            .trim_end_matches(REPLACEMENT_CHARACTER)
            .to_owned())
    }

    fn held(&self, vocabulary: &Vocabulary) -> Result<String> {
        let (written, held) = self.tokens.split_at(self.written);
        let whole = vocabulary.decode(&self.tokens)?;
        match whole.strip_prefix(&vocabulary.decode(written)?) {
            Some(text) => Ok(text.to_owned()),
            None => vocabulary.decode(held),
        }
    }
}

/// Holds back text that may be the start of a stop string.
pub(super) struct Stops {
    stops: Vec<String>,
    held: String,
}

impl Stops {
    pub(super) fn new(stops: Vec<String>) -> Self {
        Self {
            stops,
            held: String::new(),
        }
    }

    /// Returns the text that is certain, and whether a stop string follows it.
    pub(super) fn push(&mut self, text: &str, is_last: bool) -> (String, bool) {
        let mut text = std::mem::take(&mut self.held) + text;
        if let Some(start) = self.stops.iter().filter_map(|stop| text.find(stop)).min() {
            text.truncate(start);
            return (text, true);
        }
        let may_stop = |&start: &usize| {
            self.stops
                .iter()
                .any(|stop| stop.starts_with(&text[start..]))
        };
        let start = text.char_indices().map(|(start, _)| start).find(may_stop);
        if let Some(start) = start.filter(|_| !is_last) {
            self.held = text.split_off(start);
        }
        (text, false)
    }
}

#[test]
fn a_stop_string_is_found_across_pieces_and_a_false_start_is_let_go() {
    let mut stops = Stops::new(vec!["aab".into(), "é!".into()]);
    assert_eq!(stops.push("xaé", false), ("xa".into(), false));
    assert_eq!(stops.push("aaa", false), ("éa".into(), false));
    assert_eq!(stops.push("b and more", false), (String::new(), true));
    assert_eq!(stops.push("za", true), ("za".into(), false));
}
