//! A segment while it is written: buffers and steps in symbolic terms. Finishing it drops what
//! nobody reads, joins steps that are faster together, has the scheduler order them, and flattens
//! the views into tables that a request's sizes can fill quickly.

mod joining;

use std::collections::{HashMap, HashSet};

use tindra_backend::{Error, Result, Step};
use tindra_ir::{Bindings, DType, Dim};
use tindra_scheduler::{DataId, Dataflow, Strategy};

use super::view::{RegionId, View};
use crate::kernels::{Extent, Kernel};
use crate::memory::StoreBlock;
use crate::program::{Buffer, Expectation, Location, Segment, Task};

pub enum Home {
    Arena,
    /// Between two parts of one step, whose kernel finds room for as much of it as must exist at
    /// once.
    Kernel,
    Constant(StoreBlock),
    Input(usize),
    /// A register, and the shape of its tensor.
    Output(usize, Vec<Dim>),
}

struct DraftBuffer {
    home: Home,
    dtype: DType,
    length: Dim,
    label: String,
}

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
    /// The inputs that the output may lie over.
    overwritable: Vec<usize>,
}

#[derive(Default)]
pub struct Draft {
    buffers: Vec<DraftBuffer>,
    regions: Vec<Region>,
    steps: Vec<DraftStep>,
    expected: HashSet<(Dim, Dim, bool)>,
    expectations: Vec<(Dim, Dim, bool, String)>,
}

impl Draft {
    pub fn buffer(
        &mut self,
        home: Home,
        dtype: DType,
        shape: &[Dim],
        order: &[usize],
        label: &str,
    ) -> View {
        self.buffers.push(DraftBuffer {
            home,
            dtype,
            length: shape.iter().product(),
            label: label.to_owned(),
        });
        self.regions.push(Region {
            buffer: self.buffers.len() - 1,
            within: None,
        });
        View::dense(RegionId(self.regions.len() - 1), dtype, shape, order)
    }

    /// Makes a view a region of its own, so that one step can write it while others write beside
    /// it.
    pub fn part(&mut self, view: View) -> View {
        self.regions.push(Region {
            buffer: self.regions[view.region.0].buffer,
            within: Some(view.region),
        });
        View {
            region: RegionId(self.regions.len() - 1),
            ..view
        }
    }

    pub fn is_part(&self, view: &View) -> bool {
        self.regions[view.region.0].within.is_some()
    }

    /// Whether `view` was made by [`Self::part`] from `whole`.
    pub fn is_part_of(&self, view: &View, whole: &View) -> bool {
        self.regions[view.region.0].within == Some(whole.region)
    }

    pub fn is_in_arena(&self, view: &View) -> bool {
        matches!(self.buffer_of(view).home, Home::Arena)
    }

    fn buffer_of(&self, view: &View) -> &DraftBuffer {
        &self.buffers[self.regions[view.region.0].buffer]
    }

    pub fn is_whole_of_arena_buffer(&self, view: &View) -> bool {
        self.is_in_arena(view)
            && !self.is_part(view)
            && view.offset.is(0)
            && self.buffer_of(view).length == view.count()
    }

    pub fn rehome(&mut self, view: &View, home: Home) {
        self.buffers[self.regions[view.region.0].buffer].home = home;
    }

    pub fn push(
        &mut self,
        step: Step,
        kernel: Box<dyn Kernel>,
        inputs: Vec<View>,
        outputs: Vec<View>,
    ) {
        self.steps.push(DraftStep {
            step,
            kernel,
            inputs,
            outputs,
            overwritable: Vec::new(),
        });
    }

    /// Says that the latest step reads each element of this input only to compute the same element
    /// of its output.
    pub fn allow_overwriting(&mut self, input: usize) {
        let step = self.steps.last().expect("a step was just pushed");
        let (target, result) = (&step.inputs[input], &step.outputs[0]);
        let same_strides =
            |axis: usize| result.shape[axis].is(1) || target.strides[axis] == result.strides[axis];
        let coincide = (target.dtype, &target.offset, &target.shape)
            == (result.dtype, &result.offset, &result.shape)
            && (0..result.rank()).all(same_strides)
            && self.buffer_of(target).length == self.buffer_of(result).length;
        if coincide {
            self.steps
                .last_mut()
                .expect("as above")
                .overwritable
                .push(input);
        }
    }

    pub fn expect(
        &mut self,
        size: &Dim,
        wanted: &Dim,
        may_be_one: bool,
        place: impl FnOnce() -> String,
    ) {
        if self
            .expected
            .insert((size.clone(), wanted.clone(), may_be_one))
        {
            self.expectations
                .push((size.clone(), wanted.clone(), may_be_one, place()));
        }
    }

    /// Keeps the steps that lead to an output, and those that the interpreter runs, which may have
    /// effects.
    fn drop_unread(&mut self) {
        let mut is_read: Vec<bool> = self
            .buffers
            .iter()
            .map(|buffer| matches!(buffer.home, Home::Output(..)))
            .collect();
        let buffer = |view: &View| self.regions[view.region.0].buffer;
        let mut kept = Vec::new();
        for step in std::mem::take(&mut self.steps).into_iter().rev() {
            if step.step.is_fallback() || step.outputs.iter().any(|output| is_read[buffer(output)])
            {
                // The parts of a buffer that is in use at all are all written, since a reader of it
                // may wait for any.
                step.inputs
                    .iter()
                    .chain(&step.outputs)
                    .for_each(|view| is_read[buffer(view)] = true);
                kept.push(step);
            }
        }
        kept.reverse();
        self.steps = kept;
    }

    /// Offsets and strides are longer expressions than the sizes that they follow from, and may be
    /// too long.
    fn check_describable(&self) -> Result<()> {
        let is_lost = |view: &View| {
            [&view.offset]
                .into_iter()
                .chain(&view.shape)
                .chain(&view.strides)
                .any(Dim::is_unknown)
        };
        let step = self
            .steps
            .iter()
            .find(|step| step.inputs.iter().chain(&step.outputs).any(is_lost));
        let buffer = || {
            self.buffers
                .iter()
                .find(|buffer| buffer.length.is_unknown())
        };
        match step
            .map(|step| step.step.label())
            .or_else(|| Some(&buffer()?.label))
        {
            Some(label) => Err(Error::Unsupported(format!(
                "the sizes at {label:?} are too large or too intricate to plan for; \
                 export the model with fewer dynamic axes"
            ))),
            None => Ok(()),
        }
    }

    pub fn finish(mut self, typical: &Bindings) -> Result<Segment> {
        self.drop_unread();
        self.check_describable()?;
        self.join_around_depthwise();
        self.join_projections();
        let (flow, data, scratch) = self.dataflow(typical);
        let failed =
            |error: tindra_scheduler::Error| Error::Failed(format!("cannot plan memory: {error}"));
        let layout = flow
            .layout(&flow.order(Strategy::MemoryAware).map_err(failed)?)
            .map_err(failed)?;

        let mut numbers = Numbers::default();
        let (mut tasks, mut extents) = (Vec::new(), Vec::new());
        let mut steps: Vec<Option<DraftStep>> = self.steps.into_iter().map(Some).collect();
        for id in layout.order() {
            let DraftStep {
                step,
                kernel,
                inputs,
                outputs,
                ..
            } = steps[id.index()].take().expect("listed once");
            let first = extents.len();
            for view in inputs.iter().chain(&outputs) {
                let first_number = numbers
                    .push(
                        [&view.offset]
                            .into_iter()
                            .chain(&view.shape)
                            .chain(&view.strides),
                    )
                    .start;
                let (buffer, element_bytes) = (
                    self.regions[view.region.0].buffer as u32,
                    (view.dtype.bits() / 8) as u16,
                );
                extents.push(Extent {
                    buffer,
                    first_number: first_number as u32,
                    rank: view.rank() as u16,
                    element_bytes,
                });
            }
            tasks.push(Task {
                step,
                kernel,
                extents: first..extents.len(),
                inputs: inputs.len(),
                scratch: scratch[id.index()],
            });
        }
        let wholes = self
            .regions
            .iter()
            .zip(&data)
            .filter(|(region, _)| region.within.is_none());
        let mut buffers = Vec::new();
        for (
            DraftBuffer {
                home,
                dtype,
                length,
                label,
            },
            (_, &data),
        ) in self.buffers.into_iter().zip(wholes)
        {
            let location = match home {
                Home::Arena => Location::Arena(data),
                Home::Kernel => Location::Kernel,
                Home::Constant(block) => Location::Constant(block),
                Home::Input(register) => Location::Input(register),
                Home::Output(register, shape) => Location::Output(register, numbers.push(&shape)),
            };
            buffers.push(Buffer {
                location,
                dtype,
                length: numbers.push([&length]).start,
                label,
            });
        }
        let expectations =
            self.expectations
                .into_iter()
                .map(|(size, wanted, may_be_one, place)| Expectation {
                    size,
                    wanted,
                    may_be_one,
                    place,
                });
        let Numbers {
            template,
            sizes,
            blanks,
            ..
        } = numbers;
        Ok(Segment {
            tasks,
            extents,
            buffers,
            template,
            sizes,
            blanks,
            expectations: expectations.collect(),
            flow,
            layout,
        })
    }

    /// The scheduler's picture, with its names for each region and for each step's scratch.
    fn dataflow(&self, typical: &Bindings) -> (Dataflow, Vec<DataId>, Vec<DataId>) {
        let (mut flow, mut data) = (Dataflow::new(), Vec::<DataId>::new());
        for region in &self.regions {
            let DraftBuffer {
                home,
                dtype,
                length,
                ..
            } = &self.buffers[region.buffer];
            data.push(match (region.within, home) {
                (Some(whole), _) => flow.part(data[whole.0]),
                (None, Home::Arena) => {
                    flow.data(typical.size(length).unwrap_or(0).min(1 << 40) * (dtype.bits() / 8))
                }
                (None, _) => flow.external(),
            });
        }
        let mut scratch = Vec::new();
        for DraftStep {
            inputs,
            outputs,
            overwritable,
            ..
        } in &self.steps
        {
            let name = |view: &View| data[view.region.0];
            let is_planned = |view: &&View| !matches!(self.buffer_of(view).home, Home::Kernel);
            let step = flow.step(
                inputs.iter().filter(is_planned).map(name),
                outputs.iter().map(name),
            );
            overwritable
                .iter()
                .for_each(|&input| flow.allow_in_place(name(&outputs[0]), name(&inputs[input])));
            scratch.push(flow.scratch(step, 0));
        }
        (flow, data, scratch)
    }
}

/// A table of numbers, with blanks where they depend on symbols.
#[derive(Default)]
struct Numbers {
    template: Vec<usize>,
    sizes: Vec<Dim>,
    blanks: Vec<(u32, u32)>,
    index_of: HashMap<Dim, u32>,
}

impl Numbers {
    fn push<'d>(&mut self, dims: impl IntoIterator<Item = &'d Dim>) -> std::ops::Range<usize> {
        let start = self.template.len();
        for dim in dims {
            if dim.size().is_none() {
                let index = *self.index_of.entry(dim.clone()).or_insert_with(|| {
                    self.sizes.push(dim.clone());
                    self.sizes.len() as u32 - 1
                });
                self.blanks.push((self.template.len() as u32, index));
            }
            self.template.push(dim.size().unwrap_or(0));
        }
        start..self.template.len()
    }
}
