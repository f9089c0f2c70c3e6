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
