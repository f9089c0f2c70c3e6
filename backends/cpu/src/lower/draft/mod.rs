//! A segment while it is written: buffers and steps, with symbolic sizes.
//!
//! When all nodes have been lowered, [`finish`] turns the draft into a segment that can run. On the
//! way, [`joining`] merges steps that are faster together, and [`in_place`] finds the
//! updates that need no copy.

mod finish;
mod in_place;
mod joining;

use std::collections::HashSet;

use tindra_backend::Step;
use tindra_ir::{DType, Dim};

use super::view::{RegionId, View};
use crate::kernels::Kernel;
use crate::memory::StoreBlock;
use crate::program::{Expectation, Takeover};

/// Where a buffer's memory comes from.
pub enum Backing {
    /// The memory that the scheduler plans for a request's intermediate values.
    Arena,
    /// The buffer lies between two parts of one step, whose kernel finds room for as much of it as
    /// must exist at once.
    Kernel,
    Constant(StoreBlock),
    /// The tensor in this register, which an earlier stage or the caller has made.
    Input(usize),
    /// A new tensor of this shape, which goes into this register.
    Output(usize, Vec<Dim>),
    /// The tensor of the output that is this buffer, which a later step makes from it in place.
    InOutput(usize),
}

struct DraftBuffer {
    backing: Backing,
    dtype: DType,
    /// In elements.
    length: Dim,
    label: String,
}

/// What one step can write: a whole buffer, or a part of one.
struct Region {
    buffer: usize,
    /// The region that this is a part of.
    within: Option<RegionId>,
}

struct DraftStep {
    step: Step,
    kernel: Box<dyn Kernel>,
    inputs: Vec<View>,
    outputs: Vec<View>,
    /// The indices of the inputs that the output may lie over.
    overwritable: Vec<usize>,
    /// See [`Draft::allow_updating`].
    is_update: bool,
    /// What must have been written before it runs, although it reads none of that.
    waits_for: Vec<View>,
}

impl DraftStep {
    fn new(step: Step, kernel: Box<dyn Kernel>, inputs: Vec<View>, outputs: Vec<View>) -> Self {
        Self {
            step,
            kernel,
            inputs,
            outputs,
            overwritable: Vec::new(),
            is_update: false,
            waits_for: Vec::new(),
        }
    }

    /// The inputs, and then the outputs.
    fn operands(&self) -> impl Iterator<Item = &View> {
        self.inputs.iter().chain(&self.outputs)
    }
}

#[derive(Default)]
pub struct Draft {
    buffers: Vec<DraftBuffer>,
    regions: Vec<Region>,
    steps: Vec<DraftStep>,
    /// The checks on a request's sizes.
    expectations: Vec<Expectation>,
    /// What those check, so that nothing is checked twice.
    expected: HashSet<(Dim, Dim, bool)>,
    /// See [`Self::allow_appending`].
    appends: Vec<Takeover>,
}

impl Draft {
    /// Adds a buffer, and returns a dense view of all of it with the axes in `order`.
    pub fn buffer(
        &mut self,
        backing: Backing,
        dtype: DType,
        shape: &[Dim],
        order: &[usize],
        label: &str,
    ) -> View {
        let length = shape.iter().product();
        self.buffers.push(DraftBuffer {
            backing,
            dtype,
            length,
            label: label.to_owned(),
        });
        let region = self.add_region(self.buffers.len() - 1, None);
        View::dense(region, dtype, shape, order)
    }

    /// Makes a view a region of its own, so that one step can write it while others write beside
    /// it.
    pub fn part(&mut self, view: View) -> View {
        let region = self.add_region(self.buffer_index(&view), Some(view.region));
        View { region, ..view }
    }

    fn add_region(&mut self, buffer: usize, within: Option<RegionId>) -> RegionId {
        self.regions.push(Region { buffer, within });
        RegionId(self.regions.len() - 1)
    }

    /// Whether `view` was made by [`Self::part`].
    pub fn is_part(&self, view: &View) -> bool {
        self.regions[view.region.0].within.is_some()
    }

    /// Whether `view` was made by [`Self::part`] from `whole`.
    pub fn is_part_of(&self, view: &View, whole: &View) -> bool {
        self.regions[view.region.0].within == Some(whole.region)
    }

    pub fn is_in_arena(&self, view: &View) -> bool {
        matches!(self.buffer_of(view).backing, Backing::Arena)
    }

    fn buffer_index(&self, view: &View) -> usize {
        self.regions[view.region.0].buffer
    }

    fn buffer_of(&self, view: &View) -> &DraftBuffer {
        &self.buffers[self.buffer_index(view)]
    }

    pub fn is_whole_of_arena_buffer(&self, view: &View) -> bool {
        self.is_in_arena(view)
            && !self.is_part(view)
            && view.offset.is(0)
            && self.buffer_of(view).length == view.count()
    }

    /// Moves the whole buffer that `view` lies in.
    pub fn set_backing(&mut self, view: &View, backing: Backing) {
        let index = self.buffer_index(view);
        self.buffers[index].backing = backing;
    }

    /// Adds a step, after those that write its inputs.
    pub fn push(
        &mut self,
        step: Step,
        kernel: Box<dyn Kernel>,
        inputs: Vec<View>,
        outputs: Vec<View>,
    ) {
        self.steps
            .push(DraftStep::new(step, kernel, inputs, outputs));
    }

    /// Says that the latest step reads each element of this input only to compute the same element
    /// of its output. If the two are laid out alike, the scheduler may then give them one address.
    pub fn allow_overwriting(&mut self, input_index: usize) {
        let latest = self.steps.len() - 1;
        let input = &self.steps[latest].inputs[input_index];
        let output = &self.steps[latest].outputs[0];
        let is_laid_out_alike = input.dtype == output.dtype
            && input.offset == output.offset
            && input.shape == output.shape
            && output.has_strides(&input.strides)
            && self.buffer_of(input).length == self.buffer_of(output).length;
        if is_laid_out_alike {
            self.steps[latest].overwritable.push(input_index);
        }
    }

    /// Has each request check that `size` is `wanted`, or else 1 if it `may_be_one`. `place` names
    /// the node for the error message.
    pub fn expect(
        &mut self,
        size: &Dim,
        wanted: &Dim,
        may_be_one: bool,
        place: impl FnOnce() -> String,
    ) {
        let is_new = self
            .expected
            .insert((size.clone(), wanted.clone(), may_be_one));
        if is_new {
            self.expectations.push(Expectation {
                size: size.clone(),
                wanted: wanted.clone(),
                may_be_one,
                place: place(),
            });
        }
    }
}
