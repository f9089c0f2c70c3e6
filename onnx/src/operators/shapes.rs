//! Operators that rearrange elements by a pattern.

use tindra_ir::op::ReduceOp;
use tindra_ir::{DType, Op};

use super::spellings::PAD_MODES;
use super::{Operator, many, one};
use crate::error::{Result, ensure, invalid};
use crate::import::{Node, Operand, Term, list};

pub const TABLE: &[Operator] = &[
    one("CenterCropPad", "axes", center_crop_pad),
    one("Concat", "axis", |n| {
        n.pass(Op::Concat {
            axis: if n.opset < 4 {
                n.axis(1)
            } else {
                n.required("axis", Node::int)
            },
        })
    }),
    one("DepthToSpace", "blocksize mode", depth_to_space),
    one("Expand", "", |n| n.pass(Op::Expand)),
    one("Flatten", "axis", |n| {
        n.pass(Op::Flatten { axis: n.axis(1) })
    }),
    one("Identity", "", |n| Ok(n.input(0))),
    one("Pad", "mode pads value", pad).since(2),
    one("Reshape", "allowzero shape", |n| {
        Ok(n.input(0).apply(
            Op::Reshape {
                zero_copies: !n.flag("allowzero", false),
            },
            &[listed(n, "shape", 1)],
        ))
    }),
    one("Shape", "end start", |n| {
        match (n.int("start").unwrap_or(0), n.int("end")) {
            (0, None) => n.pass(Op::Shape),
            (start, end) => Ok(n.input(0).sizes(start, end.unwrap_or(i64::MAX))),
        }
    }),
    one("Size", "", |n| Ok(n.input(0).shape().product())),
    one("Slice", "axes ends starts", slice),
    one("SpaceToDepth", "blocksize mode", space_to_depth),
    many("Split", "axis num_outputs split", split).since(2),
    one("Squeeze", "axes", |n| {
        // Runtimes read an empty list as no list, and files rely on it.
        let axes = n
            .ints_or_input("axes", 1)
            .filter(|axes| axes.fixed_size(0) != Some(0));
        Ok(n.input(0).apply(Op::Squeeze, axes.as_slice()))
    }),
    one("Tile", "", |n| n.pass(Op::Tile)).since(6),
    one("Transpose", "perm", |n| {
        n.pass(Op::Transpose(n.counts("perm").unwrap_or_default()))
    }),
    one("Unsqueeze", "axes", |n| {
        Ok(n.input(0).apply(Op::Unsqueeze, &[listed(n, "axes", 1)]))
    }),
];

/// A required list that was an attribute before it became an input.
pub fn listed<'a>(n: &Node<'_, 'a>, name: &str, index: usize) -> Term<'a> {
    n.ints_or_input(name, index)
        .unwrap_or_else(|| n.fail(invalid!("{name:?} is missing")))
}

fn slice<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let mut bounds = vec![listed(n, "starts", 1), listed(n, "ends", 2)];
    let steps = n.optional(4);
    bounds.extend(
        n.ints_or_input("axes", 3)
            .or_else(|| steps.map(|steps| steps.size(0).range_from(0))),
    );
    bounds.extend(steps);
    Ok(n.input(0).apply(Op::Slice, &bounds))
}

fn pad<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.input(0);
    let value = n.optional(2).filter(|value| value.fixed_size(0) != Some(0));
    let operands = [
        listed(n, "pads", 1),
        value.unwrap_or_else(|| n.number(x.dtype(), n.real("value", 0.0))),
    ];
    Ok(x.apply(
        Op::Pad(n.choice("mode", PAD_MODES)?),
        &[&operands, n.optional(3).as_slice()].concat(),
    ))
}

fn center_crop_pad<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, axes) = (n.input(0), n.ints("axes").map(|axes| n.vector(axes)));
    let growth =
        n.input(1).cast(DType::I64) - axes.map_or(x.shape(), |axes| x.shape().gather(axes, 0));
    let before = growth / 2;
    Ok(x.pad(n.join(list![before, growth - before]), 0, axes))
}

fn split<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let (x, axis, parts) = (n.input(0), n.axis(0), n.output_count() as i64);
    ensure!(
        parts > 0 && n.int("num_outputs").is_none_or(|count| count == parts),
        "it has {parts} outputs"
    );
    let Some(lengths) = n
        .ints_or_input("split", 1)
        .filter(|lengths| lengths.fixed_size(0) != Some(0))
    else {
        let size = x.fixed_size(axis);
        let divides = n.opset >= 18 || size.is_none_or(|size| size % parts == 0);
        ensure!(
            divides,
            "axis {axis} of {} does not split into {parts} equal parts",
            x.fact().ty()
        );
        let length = (x.size(axis) + (parts - 1)) / parts;
        return Ok(match length.ints().as_deref() {
            Some(&[length]) => (0..parts)
                .map(|k| x.slice(axis, k * length, (k + 1) * length))
                .collect(),
            _ => (0..parts)
                .map(|k| x.slice(axis, length * k, length * (k + 1)))
                .collect(),
        });
    };
    ensure!(
        lengths.fixed_size(0).is_none_or(|count| count == parts),
        "it needs a length for each of {parts} outputs"
    );
    if let (Some(lengths), Some(size)) = (lengths.ints(), x.fixed_size(axis)) {
        let total = lengths.iter().try_fold(0i64, |total, &length| {
            total.checked_add(length).filter(|_| length >= 0)
        });
        ensure!(
            total == Some(size),
            "lengths {lengths:?} do not add up to {size}"
        );
        let ends = lengths.iter().scan(0, |end, length| {
            Some((std::mem::replace(end, *end + length), *end))
        });
        return Ok(ends.map(|(start, end)| x.slice(axis, start, end)).collect());
    }
    // Slices clamp, so they would not refuse lengths that do not add up.
    let x = x.with_size(axis, lengths.reduce(ReduceOp::Sum, &[0], false));
    let mut end = n.number(DType::I64, 0.0);
    let mut part = |k: i64| {
        let start = end;
        end = start + lengths.gather(k, 0);
        x.slice(axis, start, end)
    };
    Ok((0..parts).map(&mut part).collect())
}

/// The side of a block, and whether the channel is the slowest of a block's coordinates.
fn block(n: &Node<'_, '_>) -> Result<(i64, bool)> {
    let side = n.required("blocksize", Node::int);
    ensure!(
        (1..1 << 24).contains(&side),
        "blocksize {side} is out of range"
    );
    Ok((side, n.choice("mode", &[("DCR", false), ("CRD", true)])?))
}

fn depth_to_space<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, (side, is_channel_first)) = (n.input(0), block(n)?);
    let [batch, channels, height, width] = [0, 1, 2, 3].map(|axis| x.size(axis));
    let channels = channels / (side * side);
    let blocks = match is_channel_first {
        true => x
            .reshape(list![batch, channels, side, side, height, width])
            .transpose(&[0, 1, 4, 2, 5, 3]),
        false => x
            .reshape(list![batch, side, side, channels, height, width])
            .transpose(&[0, 3, 4, 1, 5, 2]),
    };
    Ok(blocks.reshape(list![batch, channels, height * side, width * side]))
}

fn space_to_depth<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, (side, is_channel_first)) = (n.input(0), block(n)?);
    let (batch, channels, height, width) =
        (x.size(0), x.size(1), x.size(2) / side, x.size(3) / side);
    let order = if is_channel_first {
        [0, 1, 3, 5, 2, 4]
    } else {
        [0, 3, 5, 1, 2, 4]
    };
    let blocks = x
        .reshape(list![batch, channels, height, side, width, side])
        .transpose(&order);
    Ok(blocks.reshape(list![batch, channels * (side * side), height, width]))
}
