//! Steps whose sizes all follow from what is known before the first of them runs.

use std::ops::Range;

use tindra_backend::Step;
use tindra_ir::{DType, Dim};
use tindra_scheduler::{DataId, Dataflow, Layout};

use crate::kernels::{Extent, Kernel};
use crate::memory::StoreBlock;

pub struct Segment {
    /// In the order in which they run.
    pub tasks: Vec<Task>,
    pub extents: Vec<Extent>,
    pub buffers: Vec<Buffer>,
    /// Every offset, size and stride, but for the blanks.
    pub template: Vec<usize>,
    /// The distinct expressions that fill the blanks.
    pub sizes: Vec<Dim>,
    /// A position in the template, and the index of its size.
    pub blanks: Vec<(u32, u32)>,
    pub expectations: Vec<Expectation>,
    pub takeovers: Vec<Takeover>,
    pub flow: Dataflow,
    pub layout: Layout,
}

pub struct Task {
    pub step: Step,
    pub kernel: Box<dyn Kernel>,
    /// Its operands, of which the first so many are `inputs`.
    pub extents: Range<usize>,
    pub inputs: usize,
    pub scratch: DataId,
}

pub struct Buffer {
    pub location: Location,
    pub dtype: DType,
    /// The position among the numbers of its count of elements.
    pub length: usize,
    pub label: String,
}

pub enum Location {
    Arena(DataId),
    /// Only its shape is given. The one kernel that uses it keeps it in scratch.
    Kernel,
    Constant(StoreBlock),
    /// A register's tensor, which is only read.
    Input(usize),
    /// A register's tensor, and the positions among the numbers of its shape.
    Output(usize, Range<usize>),
    /// At the start of the output that is this buffer, which a later step makes from it in place.
    InOutput(usize),
}

/// An output that may be made in the tensor of an input, by their indices among the buffers.
#[derive(Clone, Copy)]
pub struct Takeover {
    pub input: usize,
    pub output: usize,
}

/// What a kernel relies on, and the type rules could not decide.
pub struct Expectation {
    pub size: Dim,
    pub wanted: Dim,
    pub may_be_one: bool,
    pub place: String,
}

impl Segment {
    /// Whether the shapes of the program's inputs decide all of its sizes.
    pub fn follows_from_inputs(&self) -> bool {
        let expected = self
            .expectations
            .iter()
            .flat_map(|it| [&it.size, &it.wanted]);
        self.sizes
            .iter()
            .chain(expected)
            .all(Dim::follows_from_inputs)
    }

    pub fn registers(&self) -> impl Iterator<Item = usize> {
        self.buffers
            .iter()
            .filter_map(|buffer| match buffer.location {
                Location::Input(register) | Location::Output(register, _) => Some(register),
                _ => None,
            })
    }
}
