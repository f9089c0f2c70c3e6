use std::collections::BTreeSet;

use crate::error::{Result, ensure, invalid};

/// The position of an axis that counts from the back if negative. Fails if there is no such axis.
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let from_front = if axis < 0 { axis + rank as i64 } else { axis };
    match usize::try_from(from_front) {
        Ok(position) if position < rank => Ok(position),
        _ => Err(invalid!("axis {axis} is out of range for rank {rank}")),
    }
}

/// The positions of distinct axes, in the order given. Fails if one is out of range or repeated.
pub fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut positions = Vec::new();
    for &axis in axes {
        let position = resolve_axis(axis, rank)?;
        ensure!(
            !positions.contains(&position),
            "axis {axis} is listed twice"
        );
        positions.push(position);
    }
    Ok(positions)
}

/// The positions of a set of axes, ascending. An axis that is repeated counts once.
pub(super) fn resolve_axis_set(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let positions = axes.iter().map(|&axis| resolve_axis(axis, rank));
    let positions: BTreeSet<usize> = positions.collect::<Result<_>>()?;
    Ok(positions.into_iter().collect())
}

/// The rank without a set of axes of which only the list's length may be known. It is an error
/// if such a list turns out to repeat an axis.
pub(super) fn rank_without(rank: usize, listed: Option<usize>) -> Option<usize> {
    rank.checked_sub(listed?)
}
