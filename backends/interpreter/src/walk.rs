//! Index arithmetic on row-major arrays.

use tindra_backend::{Error, Result};
use tindra_ir::op::resolve_axis;

/// The distance between neighbours along each axis.
pub fn strides(shape: &[usize]) -> Vec<isize> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as isize;
    }
    strides
}

/// The offsets `start + coordinates · strides`, for all coordinates within a shape in row-major
/// order.
#[derive(Clone)]
pub struct Offsets {
    /// The size, stride and present coordinate of each axis, innermost first.
    axes: Vec<(usize, isize, usize)>,
    next: isize,
    remaining: usize,
}

impl Offsets {
    pub fn new(shape: &[usize], strides: &[isize], start: isize) -> Self {
        let axes = shape
            .iter()
            .zip(strides)
            .rev()
            .filter(|(size, _)| **size > 1);
        let axes = axes.map(|(&size, &stride)| (size, stride, 0)).collect();
        Self {
            axes,
            next: start,
            remaining: shape.iter().product(),
        }
    }

    /// Where each element of an array of shape `to` lies in one of shape `from` that broadcasts to
    /// it.
    pub fn broadcast(from: &[usize], to: &[usize]) -> Self {
        let mut steps = vec![0; to.len() - from.len()];
        for (stride, &size) in strides(from).into_iter().zip(from) {
            steps.push(if size == 1 { 0 } else { stride });
        }
        Self::new(to, &steps, 0)
    }
}

impl Iterator for Offsets {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        self.remaining = self.remaining.checked_sub(1)?;
        let offset = self.next as usize;
        // Count like an odometer: an axis at its end goes back to 0, and the next one advances.
        for (size, stride, coordinate) in &mut self.axes {
            if *coordinate + 1 < *size {
                *coordinate += 1;
                self.next += *stride;
                break;
            }
            self.next -= *stride * *coordinate as isize;
            *coordinate = 0;
        }
        Some(offset)
    }
}

/// A shape seen as `[outer, size, inner]` around one axis. A *line* is the `size` elements that
/// differ only in their position along that axis.
#[derive(Clone, Copy)]
pub struct AxisView {
    pub outer: usize,
    pub size: usize,
    pub inner: usize,
}

impl AxisView {
    pub fn new(shape: &[usize], axis: i64) -> Result<Self> {
        let axis = resolve_axis(axis, shape.len())?;
        Ok(Self {
            outer: shape[..axis].iter().product(),
            size: shape[axis],
            inner: shape[axis + 1..].iter().product(),
        })
    }

    /// The number of lines along the axis.
    pub fn lines(self) -> usize {
        self.outer * self.inner
    }

    /// The offset of element `position` of a line.
    pub fn at(self, line: usize, position: usize) -> usize {
        (line / self.inner * self.size + position) * self.inner + line % self.inner
    }

    /// The offsets of a line's elements.
    pub fn line(self, line: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
        let first = self.at(line, 0);
        (0..self.size).map(move |position| first + position * self.inner)
    }
}

/// The coordinates of a row-major offset.
pub fn coordinates(mut offset: usize, shape: &[usize]) -> Vec<usize> {
    let mut coordinates = vec![0; shape.len()];
    for (coordinate, &size) in coordinates.iter_mut().zip(shape).rev() {
        *coordinate = offset % size;
        offset /= size;
    }
    coordinates
}

/// The position of an index that counts from the back if negative.
pub fn position(index: i128, size: usize) -> Result<usize> {
    let from_front = if index < 0 {
        index + size as i128
    } else {
        index
    };
    match usize::try_from(from_front) {
        Ok(position) if position < size => Ok(position),
        _ => Err(Error::invalid(format!(
            "index {index} is out of range for an axis of size {size}"
        ))),
    }
}
