//! Regular expressions, in the syntax of RE2 that ONNX prescribes.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input, MatchKind};

use crate::error::{Result, invalid};

/// A regular expression. A search takes time in proportion to the text.
#[derive(Clone)]
pub struct Pattern(Arc<Compiled>);

struct Compiled {
    source: String,
    /// Finds where the first match starts.
    first: Regex,
    /// From a given start, finds the longest match.
    longest: Regex,
}

impl Pattern {
    /// Compiles a pattern in RE2's syntax, in which `\w`, `\d`, `\s` and `\b` know only ASCII.
    ///
    /// # Errors
    /// If it is malformed, or takes over 10 MiB once it is compiled.
    pub fn new(source: &str) -> Result<Self> {
        let translated = translate(source);
        let compile = |kind| {
            let built = Regex::builder()
                .configure(Regex::config().match_kind(kind))
                .build(&translated);
            built.map_err(|error| {
                let cause = error
                    .syntax_error()
                    .map_or(error.to_string(), ToString::to_string);
                let cause = cause
                    .lines()
                    .last()
                    .unwrap_or_default()
                    .trim_start_matches("error: ");
                invalid!("the pattern {source:?} is not usable: {cause}")
            })
        };
        Ok(Self(Arc::new(Compiled {
            source: source.to_owned(),
            first: compile(MatchKind::LeftmostFirst)?,
            longest: compile(MatchKind::All)?,
        })))
    }

    /// The pattern as it was given.
    pub fn source(&self) -> &str {
        &self.0.source
    }

    /// Whether it matches all of a text.
    pub fn matches(&self, text: &str) -> bool {
        self.longest_end(text, 0) == Some(text.len())
    }

    /// The longest of the matches that start first, at byte `from` or later.
    pub fn find(&self, text: &str, from: usize) -> Option<Range<usize>> {
        text.get(from..)?;
        let start = self.0.first.find(Input::new(text).range(from..))?.start();
        Some(start..self.longest_end(text, start)?)
    }

    fn longest_end(&self, text: &str, start: usize) -> Option<usize> {
        let input = Input::new(text).range(start..).anchored(Anchored::Yes);
        Some(self.0.longest.search_half(&input)?.offset())
    }
}

/// Rewrites what the `regex` crates would read otherwise than RE2 does.
fn translate(source: &str) -> String {
    let mut out = String::new();
    let literal = |c: char| format!(r"\x{{{:x}}}", u32::from(c));
    // Within a class, the length that `out` had when its members began.
    let mut class_start = None;
    let mut rest = source;
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        match (c, class_start) {
            ('\\', _) if rest.starts_with('Q') => {
                let (quoted, after) = rest[1..].split_once(r"\E").unwrap_or((&rest[1..], ""));
                out.extend(quoted.chars().map(literal));
                rest = after;
            }
            ('\\', _) => {
                let (escaped, after) = rest.split_at(rest.chars().next().map_or(0, char::len_utf8));
                rest = after;
                match escaped {
                    "w" => out += "[[:word:]]",
                    "W" => out += "[[:^word:]]",
                    "d" => out += "[0-9]",
                    "D" => out += "[^0-9]",
                    "s" => out += r"[\t\n\f\r ]",
                    "S" => out += r"[^\t\n\f\r ]",
                    "b" | "B" => out.extend([r"(?-u:\", escaped, ")"]),
                    "<" | ">" => out += escaped,
                    _ => out.extend([r"\", escaped]),
                }
            }
            ('[', None) => {
                out += if rest.starts_with('^') { "[^" } else { "[" };
                rest = rest.strip_prefix('^').unwrap_or(rest);
                class_start = Some(out.len());
            }
            ('[', Some(_)) if rest.starts_with(':') && rest.contains(":]") => {
                let (name, after) = rest.split_once(":]").unwrap_or_default();
                out.extend(["[", name, ":]"]);
                rest = after;
            }
            (']', Some(start)) if out.len() > start => {
                out.push(c);
                class_start = None;
            }
            // These would nest classes, or combine them.
            ('[' | ']' | '&' | '~', Some(_)) => out += &literal(c),
            ('-', Some(_)) if out.ends_with('-') => out += &literal(c),
            ('{', None)
                if !rest.starts_with(|c: char| c.is_ascii_digit()) && !takes_braces(&out) =>
            {
                out += &literal(c);
            }
            _ => out.push(c),
        }
    }
    out
}

/// Whether a pattern ends in an escape whose argument follows in braces.
fn takes_braces(pattern: &str) -> bool {
    [r"\p", r"\P", r"\x"]
        .iter()
        .any(|escape| pattern.ends_with(escape))
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source() == other.source()
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source().fmt(f)
    }
}

#[test]
fn patterns_mean_what_they_do_in_re2() {
    for (source, text, found) in [
        (r"\b\w\w+\b", "é aé12 b", Some("12")),
        (r"a|ab|abc?", "xabd", Some("ab")),
        (r"[^\W\d]+", "12éab3", Some("ab")),
        (r"[][&&]+", "a[&]b", Some("[&]")),
        (r"[[:upper:]\s]+", "aB Cd", Some("B C")),
        (r"\Qa.\E\<{x}", "ab a.<{x}", Some("a.<{x}")),
        (r"\p{Greek}{2}", "aβγδ", Some("βγ")),
        (r"^b", "ab", None),
    ] {
        let range = Pattern::new(source).unwrap().find(text, 0);
        assert_eq!(range.map(|range| &text[range]), found, "{source}");
    }
    assert!(Pattern::new("a|ab").unwrap().matches("ab"));
    assert!(Pattern::new("(a").is_err() && Pattern::new(r"a\").is_err());
}
