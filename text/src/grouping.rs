//! Groups texts of similar lengths, so that little is spent on padding.

use std::cmp::Reverse;

/// A run of more tokens than this gains nothing for each, and falls out of the caches.
const MOST_TOKENS: usize = 1024;
/// A group may have this many tokens of padding, which is about what a further run would cost,
const FREE_PADDING: usize = 8;
/// and one more for each so many tokens of text.
const TOKENS_PER_PADDING: usize = 32;

/// The texts of one run, by their positions. The first is the longest.
pub(crate) type Group = Vec<usize>;

/// Without `may_pad`, the texts of a group are equally long.
pub(crate) fn group(lengths: &[usize], most_rows: usize, may_pad: bool) -> Vec<Group> {
    let mut order: Vec<usize> = (0..lengths.len()).collect();
    order.sort_by_key(|&text| Reverse(lengths[text]));

    let mut groups: Vec<Group> = Vec::new();
    let mut tokens = 0;
    for text in order {
        tokens += lengths[text];
        let fits = |group: &&mut Group| {
            let padded = lengths[group[0]] * (group.len() + 1);
            let allowed = if may_pad {
                FREE_PADDING + tokens / TOKENS_PER_PADDING
            } else {
                0
            };
            group.len() < most_rows && padded <= MOST_TOKENS && padded - tokens <= allowed
        };
        if let Some(group) = groups.last_mut().filter(fits) {
            group.push(text);
        } else {
            groups.push(vec![text]);
            tokens = lengths[text];
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_hold_each_text_once_and_waste_little() {
        let lengths: Vec<usize> = (0..300).map(|n| 3 + n * n % 251 / (1 + n % 7)).collect();
        let padded =
            |groups: &[Group]| -> usize { groups.iter().map(|g| g.len() * lengths[g[0]]).sum() };
        let tokens: usize = lengths.iter().sum();

        let groups = group(&lengths, 16, true);
        let mut texts = groups.concat();
        texts.sort_unstable();
        assert_eq!(texts, Vec::from_iter(0..300));
        assert!(groups.len() < 50 && groups.iter().all(|group| group.len() <= 16));
        assert!(padded(&groups) < tokens + tokens / 15);
        assert_eq!(padded(&group(&lengths, 16, false)), tokens);
    }
}
