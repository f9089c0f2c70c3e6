//! Numbers as spreadsheets write them, in any country.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};

/// What pandas, R, databases and spreadsheets write for a missing value.
const MISSING: [&str; 9] = [
    "", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", r"\n",
];
/// Besides the other mark, these may stand between thousands.
const GROUPING: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// A decimal mark.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Mark {
    Point,
    Comma,
}

impl Mark {
    /// Itself, and the other one.
    fn characters(self) -> (char, char) {
        match self {
            Self::Point => ('.', ','),
            Self::Comma => (',', '.'),
        }
    }

    /// The mark that a cell shows, if it is a number with only that one.
    pub fn shown_by(cell: &str) -> Option<Self> {
        match [Self::Point, Self::Comma].map(|mark| mark.plain(cell).is_some()) {
            [true, false] => Some(Self::Point),
            [false, true] => Some(Self::Comma),
            _ => None,
        }
    }

    /// The number as Rust spells it, if it is one with this mark.
    fn plain(self, cell: &str) -> Option<Cow<'_, str>> {
        let (mark, other) = self.characters();
        if !cell.contains(other) && cell.parse::<f64>().is_ok() {
            return Some(cell.into());
        }
        let cell = cell.replace('−', "-");
        let (whole, fraction) = cell.split_once(mark).unwrap_or((&cell, ""));
        let groups = Vec::from_iter(whole.split(|c| c == other || GROUPING.contains(&c)));
        let first = groups[0].trim_start_matches(['+', '-']);
        let is_grouped = (1..=3).contains(&first.len())
            && !first.starts_with('0')
            && groups[1..]
                .iter()
                .all(|group| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit()));
        let point = if cell.contains(mark) { "." } else { "" };
        let plain = [&groups.concat(), point, fraction].concat();
        let is_number = (groups.len() == 1 || is_grouped)
            && !fraction.contains(other)
            && plain.parse::<f64>().is_ok();
        is_number.then_some(plain.into())
    }
}

pub fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

/// `TRUE` and `FALSE` are numbers too.
pub fn is_number(cell: &str) -> bool {
    !is_missing(cell)
        && [Mark::Point, Mark::Comma]
            .into_iter()
            .any(|mark| plain(cell, Some(mark)).is_ok())
}

/// A cell as Rust spells numbers. Without a mark, it must mean the same with either.
pub fn plain(cell: &str, mark: Option<Mark>) -> Result<Cow<'_, str>> {
    if let Some(number) = mark.and_then(|mark| mark.plain(cell)) {
        return Ok(number);
    }
    match (mark, Mark::Point.plain(cell), Mark::Comma.plain(cell)) {
        (_, None, None) if is_missing(cell) => Ok("NaN".into()),
        (_, None, None) if cell.eq_ignore_ascii_case("true") => Ok("1".into()),
        (_, None, None) if cell.eq_ignore_ascii_case("false") => Ok("0".into()),
        (_, None, None) => bail!("{cell:?} is not a number"),
        (Some(_), ..) => bail!("{cell:?} has another decimal mark than the table's"),
        (None, Some(a), Some(b)) => {
            ensure!(
                a == b,
                "{cell:?} may be {a} or {b}; say which with --decimal point or --decimal comma"
            );
            Ok(a)
        }
        (None, Some(only), None) | (None, None, Some(only)) => Ok(only),
    }
}
