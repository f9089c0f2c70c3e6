//! The distinct elements of a vector. A hash table groups equal elements while there are few
//! groups, and a sort otherwise.

use tindra_backend::Result;
use tindra_interpreter::shared::Scratch;
use tindra_ir::{DType, Tensor};

use super::DirectCall;
use crate::kernels::convert::{read_doubles, read_integers};
use crate::kernels::number::Number;
use crate::kernels::sort::{Entry, sort};

/// The most groups in the hash table, which then stays in L2.
const MOST_HASHED: usize = 16 << 10;

/// A search of the table that takes more steps means that the elements were chosen to collide.
const MOST_PROBES: usize = 64;

/// A group of equal elements.
#[derive(Clone, Copy, Default)]
struct Group {
    rank: u64,
    first: usize,
    count: usize,
}

/// Gives the distinct elements, where each first occurs, each element's group, and the counts.
pub fn unique(direct: &DirectCall<'_>, x: &Tensor, sorted: bool) -> Result<Vec<Tensor>> {
    let cx = direct.cx;
    let ranks = ranks_of(direct, x)?;
    let mut inverse = cx.zeros(DType::I64, &[x.len()])?;
    let group_of = inverse.as_mut_slice::<i64>()?;

    // The table finds the groups in their order of occurrence, and the sort in ascending order.
    let (mut groups, are_sorted) = match group_by_hashing(direct, &ranks, group_of)? {
        Some(groups) => (groups, false),
        None => (group_by_sorting(direct, &ranks, group_of)?, true),
    };
    if are_sorted != sorted {
        let key = |group: &Group| {
            if sorted {
                group.rank
            } else {
                group.first as u64
            }
        };
        groups = reordered(direct, &groups, key, group_of)?;
    }

    let mut distinct = cx.zeros(x.dtype(), &[groups.len()])?;
    let mut firsts = cx.zeros(DType::I64, &[groups.len()])?;
    let mut counts = cx.zeros(DType::I64, &[groups.len()])?;
    let width = x.dtype().bits() / 8;
    let first_of = firsts.as_mut_slice::<i64>()?;
    let count_of = counts.as_mut_slice::<i64>()?;
    for (number, element) in distinct.bytes_mut()?.chunks_mut(width).enumerate() {
        cx.tick(4)?;
        let Group { first, count, .. } = groups[number];
        element.copy_from_slice(&x.bytes()[first * width..][..width]);
        first_of[number] = first as i64;
        count_of[number] = count as i64;
    }
    Ok(vec![distinct, firsts, inverse, counts])
}

/// The [rank](Number::rank) of each element.
fn ranks_of<'a>(direct: &DirectCall<'a>, x: &Tensor) -> Result<Scratch<'a, u64>> {
    let dtype = x.dtype();
    let from = x.bytes().as_ptr();
    // SAFETY: each call reads one element of `x`, whose type lowering has checked.
    direct.cx.scratch(x.len(), |index| unsafe {
        let from = from.add(index * (dtype.bits() / 8));
        let (mut float, mut integer) = (0.0, 0);
        if dtype.is_float() {
            read_doubles(dtype, from, 1, &mut float, 1);
            float.rank()
        } else {
            read_integers(dtype, from, 1, &mut integer, 1);
            integer.rank()
        }
    })
}

/// `None` if there are too many groups.
fn group_by_hashing<'a>(
    direct: &DirectCall<'a>,
    ranks: &[u64],
    group_of: &mut [i64],
) -> Result<Option<Scratch<'a, Group>>> {
    const EMPTY: u16 = u16::MAX;
    let capacity = ranks.len().min(MOST_HASHED);
    let bits = (4 * capacity).next_power_of_two().ilog2().max(1);
    let mut table = direct.cx.scratch(1 << bits, |_| EMPTY)?;
    let mut groups: Scratch<'_, Group> = direct.cx.scratch_with_capacity(capacity)?;
    for (index, &rank) in ranks.iter().enumerate() {
        direct.cx.tick(1)?;
        // Fibonacci hashing, and linear probing. A float's low bits are often all zero.
        let hash = (rank ^ rank >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits);
        let mut slots = (0..MOST_PROBES).map(|probe| (hash as usize + probe) & (table.len() - 1));
        let fits =
            |&slot: &usize| table[slot] == EMPTY || groups[usize::from(table[slot])].rank == rank;
        let Some(slot) = slots.find(fits) else {
            return Ok(None);
        };
        if table[slot] == EMPTY {
            if groups.len() == capacity {
                return Ok(None);
            }
            table[slot] = groups.len() as u16;
            groups.push(Group {
                rank,
                first: index,
                count: 0,
            });
        }
        groups[usize::from(table[slot])].count += 1;
        group_of[index] = table[slot].into();
    }
    Ok(Some(groups))
}

fn group_by_sorting<'a>(
    direct: &DirectCall<'a>,
    ranks: &[u64],
    group_of: &mut [i64],
) -> Result<Scratch<'a, Group>> {
    let DirectCall { call, cx } = direct;
    let mut entries = cx.scratch(ranks.len(), |index| u128::new(ranks[index], index))?;
    let mut spare = cx.scratch(ranks.len(), |_| 0)?;
    let mut groups: Scratch<'_, Group> = cx.scratch_with_capacity(ranks.len())?;
    for entry in sort(call, &mut entries, &mut spare)? {
        cx.tick(2)?;
        match groups.last_mut() {
            Some(group) if group.rank == entry.rank() => group.count += 1,
            _ => groups.push(Group {
                rank: entry.rank(),
                first: entry.index(),
                count: 1,
            }),
        }
        group_of[entry.index()] = groups.len() as i64 - 1;
    }
    Ok(groups)
}

/// The groups in the order of their keys. Renumbers `group_of` to match.
fn reordered<'a>(
    direct: &DirectCall<'a>,
    groups: &[Group],
    key: impl Fn(&Group) -> u64,
    group_of: &mut [i64],
) -> Result<Scratch<'a, Group>> {
    let DirectCall { call, cx } = direct;
    let mut entries = cx.scratch(groups.len(), |old| u128::new(key(&groups[old]), old))?;
    let mut spare = cx.scratch(groups.len(), |_| 0)?;
    let order = sort(call, &mut entries, &mut spare)?;
    let mut new_number = cx.scratch(groups.len(), |_| 0)?;
    let groups = cx.scratch(groups.len(), |new| {
        new_number[order[new].index()] = new as i64;
        groups[order[new].index()]
    })?;
    for group in group_of {
        cx.tick(2)?;
        *group = new_number[*group as usize];
    }
    Ok(groups)
}
