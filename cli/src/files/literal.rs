//! The Python literals of a `.npy` header, such as `{'descr': '<f4', 'shape': (2, 3), }`.
//!
//! The crates `py_literal` (0.4) and `npyz` (0.9), which uses it, do not suit untrusted files.
//! Their parser's time doubles with each nested bracket, so a header of 150 bytes can keep it busy
//! for years. They also refuse Python 2's `3L`, which NumPy reads.

use std::fmt;

/// An array of numbers needs two levels. More are read so that a structured type can be named in
/// an error, and no more than this so that the recursion is bounded.
const DEEPEST_NESTING: usize = 32;

pub enum Literal<'a> {
    /// What stands between quotes. No type that we read has an escape in its name.
    String(&'a str),
    /// A number, or a name such as `True`.
    Word(&'a str),
    /// A tuple or a list.
    Sequence(Vec<Self>),
    Dict(Vec<(Self, Self)>),
}

impl<'a> Literal<'a> {
    /// `None` unless the text is exactly one literal. Time and memory are linear in its length.
    pub fn parse(text: &'a str) -> Option<Self> {
        let mut parser = LiteralParser { rest: text };
        let literal = parser.literal(0)?;
        parser.rest.trim().is_empty().then_some(literal)
    }

    /// A dictionary's value for `key`. If the key repeats, the last one counts, as in Python.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Dict(entries) = self else {
            return None;
        };
        let (_, value) = entries
            .iter()
            .rfind(|(name, _)| name.as_str() == Some(key))?;
        Some(value)
    }

    pub fn as_str(&self) -> Option<&'a str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    pub fn as_bool(&self) -> Option<bool> {
        // NumPy writes only capitals, but other programs write these files too.
        match self {
            Self::Word("True" | "true") => Some(true),
            Self::Word("False" | "false") => Some(false),
            _ => None,
        }
    }

    pub fn as_size(&self) -> Option<usize> {
        let Self::Word(word) = self else { return None };
        // Python 2 wrote 3L for 3.
        let digits = word.strip_suffix('L').unwrap_or(word);
        digits.parse().ok()
    }

    pub fn as_sequence(&self) -> Option<&[Self]> {
        match self {
            Self::Sequence(items) => Some(items),
            _ => None,
        }
    }
}

impl fmt::Debug for Literal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::String(text) => write!(f, "{text:?}"),
            Self::Word(word) => f.write_str(word),
            Self::Sequence(items) => f.debug_list().entries(items).finish(),
            Self::Dict(entries) => {
                let pairs = entries.iter().map(|(key, value)| (key, value));
                f.debug_map().entries(pairs).finish()
            }
        }
    }
}

/// Recursive descent, without backtracking. Its methods return `None` for malformed text.
struct LiteralParser<'a> {
    /// The text that has not been read.
    rest: &'a str,
}

impl<'a> LiteralParser<'a> {
    /// Reads one literal that lies within `depth` pairs of brackets.
    fn literal(&mut self, depth: usize) -> Option<Literal<'a>> {
        if depth > DEEPEST_NESTING {
            return None;
        }
        for quote in ['\'', '"'] {
            if self.accept(quote) {
                let (text, rest) = self.rest.split_once(quote)?;
                self.rest = rest;
                return Some(Literal::String(text));
            }
        }
        for (open, close) in [('(', ')'), ('[', ']')] {
            if self.accept(open) {
                let items = self.items(close, |parser| parser.literal(depth + 1))?;
                return Some(Literal::Sequence(items));
            }
        }
        if self.accept('{') {
            let entries = self.items('}', |parser| parser.entry(depth + 1))?;
            return Some(Literal::Dict(entries));
        }
        self.word()
    }

    /// Reads `key: value`.
    fn entry(&mut self, depth: usize) -> Option<(Literal<'a>, Literal<'a>)> {
        let key = self.literal(depth)?;
        if !self.accept(':') {
            return None;
        }
        Some((key, self.literal(depth)?))
    }

    /// Reads items up to the bracket `close`. Commas separate them, and one may follow the last.
    fn items<T>(&mut self, close: char, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(close) {
            items.push(item(self)?);
            if !self.accept(',') {
                return self.accept(close).then_some(items);
            }
        }
        Some(items)
    }

    fn word(&mut self) -> Option<Literal<'a>> {
        let ends_word = |c: char| !(c.is_ascii_alphanumeric() || c == '-' || c == '.');
        let length = self.rest.find(ends_word).unwrap_or(self.rest.len());
        let (word, rest) = self.rest.split_at(length);
        self.rest = rest;
        (!word.is_empty()).then_some(Literal::Word(word))
    }

    /// Skips white space, and then `symbol` if it comes next. Returns whether it did.
    fn accept(&mut self, symbol: char) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(symbol) else {
            return false;
        };
        self.rest = rest;
        true
    }
}
