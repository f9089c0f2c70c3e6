//! The types in which matrix products and convolutions sum.

use std::num::Wrapping;
use std::ops::{AddAssign, Mul};

use tindra_backend::Result;

use crate::context::{NodeContext, Scratch};
use crate::element::{Input, Output};

/// The type in which products are summed: `f64` for floats, and for integers one that wraps as they
/// do.
pub trait Accumulator: Copy + Default + AddAssign + Mul<Output = Self> {
    fn read(x: Input<'_>, index: usize) -> Self;
    fn write(self, y: &mut Output<'_>, index: usize);

    fn read_all<'c>(cx: &NodeContext<'c>, x: Input<'_>) -> Result<Scratch<'c, Self>> {
        cx.scratch(x.len(), |index| Self::read(x, index))
    }
}

impl Accumulator for f64 {
    fn read(x: Input<'_>, index: usize) -> Self {
        x.float(index)
    }

    fn write(self, y: &mut Output<'_>, index: usize) {
        y.set_float(index, self);
    }
}

pub type Integer = Wrapping<i64>;

impl Accumulator for Integer {
    fn read(x: Input<'_>, index: usize) -> Self {
        Wrapping(x.int(index) as i64)
    }

    fn write(self, y: &mut Output<'_>, index: usize) {
        y.set_int(index, self.0.into());
    }
}
