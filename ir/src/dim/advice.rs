//! Turns a condition that a request's sizes break into advice, such as "`length` is 600, but the
//! model allows at most 512".
//!
//! The condition is a black box, so that one search serves every check of every backend. It is
//! tried at other sizes of one symbol at a time, and the sizes that pass are then described.

use super::{Bindings, Dim, LARGEST_SIZE, Symbol};

/// Every size up to this one is tried, and every size within this distance of the request's.
const NEAR: usize = 1024;
/// No more symbols are varied than this, which bounds the time.
const MAX_SYMBOLS: usize = 8;

/// The sizes of one symbol that would pass.
#[derive(Clone, Copy)]
enum Allowed {
    AtMost(usize),
    AtLeast(usize),
    MultiplesOf(usize),
    Only(usize),
    /// The nearest two, of a set that has no simpler description.
    Nearest(usize, usize),
}

struct Advice {
    symbol: Symbol,
    given: usize,
    allowed: Allowed,
    /// The size nearest to the given one that passes.
    nearest: usize,
}

impl Advice {
    /// Advice with a lower cost is likelier to name the size that the user got wrong.
    fn cost(&self) -> (bool, f64) {
        // A size of 1 broadcasts against anything, so it passes many checks by accident.
        let is_accident = matches!(self.allowed, Allowed::Only(1));
        let change = self.nearest.abs_diff(self.given) as f64 / self.given.max(1) as f64;
        (is_accident, change)
    }
}

impl Bindings {
    /// Says which of the inputs' sizes breaks a condition on `dims`, and what would do instead.
    /// `None` if the condition holds, or if no other size of any one symbol makes it hold.
    #[doc(hidden)]
    pub fn advise(&self, dims: &[&Dim], holds: &dyn Fn(&Self) -> bool) -> Option<String> {
        if holds(self) {
            return None;
        }
        let symbols = self.named_symbols(dims);
        let values = dims.iter().filter_map(|dim| self.value(dim));
        let mut hints: Vec<usize> = values.filter_map(|value| value.try_into().ok()).collect();
        hints.extend(symbols.iter().map(|(_, size)| size));

        // Look for the one symbol whose size is best changed.
        let search = |(symbol, given): &(Symbol, usize)| {
            let passes = |size| self.with(symbol, size).is_some_and(|sizes| holds(&sizes));
            let (allowed, nearest) = allowed_sizes(*given, &hints, &passes)?;
            Some(Advice {
                symbol: symbol.clone(),
                given: *given,
                allowed,
                nearest,
            })
        };
        let best = symbols.iter().filter_map(search).reduce(|best, other| {
            if other.cost() < best.cost() {
                other
            } else {
                best
            }
        })?;

        // Another symbol matters if the advice stops being good when that one changes.
        let mended = self.with(&best.symbol, best.nearest)?;
        let matters = |(symbol, size): &&(Symbol, usize)| {
            let breaks = |size| mended.with(symbol, size).is_some_and(|s| !holds(&s));
            *symbol != best.symbol && (breaks(size + 1) || (*size > 1 && breaks(size - 1)))
        };
        let others: Vec<_> = symbols.iter().filter(matters).collect();
        Some(in_words(&best, &others))
    }

    /// Gives advice on sizes of which one is negative or undefined.
    #[doc(hidden)]
    pub fn advise_on_sizes(&self, dims: &[Dim]) -> Option<String> {
        // A product of sizes would mislead, since two negative factors also make it positive.
        let failing = dims.iter().filter(|dim| self.size(dim).is_err());
        let simplest = failing.min_by_key(|dim| self.named_symbols(&[dim]).len())?;
        let is_filled = |sizes: &Self| sizes.value(simplest).is_some_and(|size| size > 0);
        self.advise(&[simplest], &is_filled)
    }

    /// The symbols in `dims` that the inputs give, with their sizes.
    fn named_symbols(&self, dims: &[&Dim]) -> Vec<(Symbol, usize)> {
        let mut symbols = Vec::new();
        for dim in dims {
            dim.visit_symbols(&mut |symbol| {
                if symbol.name().is_some()
                    && let Some(size) = self.get(symbol)
                {
                    symbols.push((symbol.clone(), size));
                }
            });
        }
        symbols.sort();
        symbols.dedup();
        symbols.truncate(MAX_SYMBOLS);
        symbols
    }

    fn with(&self, symbol: &Symbol, size: usize) -> Option<Self> {
        let mut sizes = self.clone();
        sizes.set(symbol, size).ok()?;
        Some(sizes)
    }
}

/// The sizes that pass, and the nearest of them to `given`, which does not. A size of 0 is never
/// advised.
fn allowed_sizes(
    given: usize,
    hints: &[usize],
    passes: &dyn Fn(usize) -> bool,
) -> Option<(Allowed, usize)> {
    let below = nearest_passing(given, hints, passes, |size| size < given);
    let above = nearest_passing(given, hints, passes, |size| size > given);
    let all_pass = |sizes: [usize; 3]| sizes.into_iter().all(passes);
    // Where 1 stands alone, it passes only by broadcasting.
    let below = below.filter(|&size| size > 1 || above.is_none());

    Some(match (below, above) {
        (None, None) => return None,
        (Some(below), None) if below > 1 && all_pass([below - 1, below.div_ceil(2), 2]) => {
            (Allowed::AtMost(below), below)
        }
        (Some(below), None) => (Allowed::Only(below), below),
        (None, Some(above)) if all_pass([1, 2, above + 1].map(|more| above + more)) => {
            (Allowed::AtLeast(above), above)
        }
        (None, Some(above)) if above > 1 && all_pass([2, 3, 5].map(|times| above * times)) => {
            (Allowed::MultiplesOf(above), above)
        }
        (None, Some(above)) => (Allowed::Only(above), above),
        (Some(below), Some(above)) => {
            let period = above - below;
            let is_periodic = below % period == 0 && all_pass([period, 2 * period, above + period]);
            let allowed = if is_periodic {
                Allowed::MultiplesOf(period)
            } else {
                Allowed::Nearest(below, above)
            };
            let is_below_nearer = given - below < above - given;
            (allowed, if is_below_nearer { below } else { above })
        }
    })
}

/// The size nearest to `given`, on the chosen side of it, that is found to pass.
fn nearest_passing(
    given: usize,
    hints: &[usize],
    passes: &dyn Fn(usize) -> bool,
    is_on_side: impl Fn(usize) -> bool,
) -> Option<usize> {
    // The advice is checked at a few multiples of what is found, which must not overflow.
    let largest = LARGEST_SIZE / 8;
    let nearby = given.saturating_sub(NEAR)..=given.saturating_add(NEAR);
    let powers_of_two = (0..largest.ilog2()).map(|exponent| 1 << exponent);
    let mut candidates: Vec<usize> = (1..=NEAR).chain(nearby).chain(powers_of_two).collect();
    candidates.extend(hints);
    candidates.retain(|&size| (1..=largest).contains(&size) && is_on_side(size));
    candidates.sort_by_key(|size| size.abs_diff(given));
    candidates.dedup();
    let position = candidates.iter().position(|&size| passes(size))?;

    // Bisect the gap to the last candidate that failed.
    let mut passing = candidates[position];
    let mut failing = position.checked_sub(1).map_or(given, |k| candidates[k]);
    while passing.abs_diff(failing) > 1 {
        let middle = passing.midpoint(failing);
        if passes(middle) {
            passing = middle;
        } else {
            failing = middle;
        }
    }
    Some(passing)
}

/// `others` are the further symbols on whose sizes the advice depends.
fn in_words(advice: &Advice, others: &[&(Symbol, usize)]) -> String {
    let state = |symbol: &Symbol, size| {
        let name = symbol.name().unwrap_or_default();
        format!("`{}` is {size}", name.escape_debug())
    };
    let given = state(&advice.symbol, advice.given);
    if let (Allowed::Only(size), [(other, other_size)]) = (advice.allowed, others)
        && size == *other_size
    {
        let other = state(other, size);
        return format!("{given} and {other}, but the model needs them to be equal");
    }

    let rule = match advice.allowed {
        Allowed::AtMost(size) => format!("allows at most {size}"),
        Allowed::AtLeast(size) => format!("needs at least {size}"),
        Allowed::MultiplesOf(size) => format!("needs a multiple of {size}"),
        Allowed::Only(size) => format!("needs a size such as {size}"),
        Allowed::Nearest(below, above) => format!("needs a size such as {below} or {above}"),
    };
    let others: Vec<String> = others
        .iter()
        .map(|(symbol, size)| state(symbol, *size))
        .collect();
    if others.is_empty() {
        return format!("{given}, but the model {rule}");
    }
    format!(
        "{given}, but the model {rule} when {}",
        others.join(" and ")
    )
}
