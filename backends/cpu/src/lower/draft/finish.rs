//! Turns a draft into a segment. Its views are flattened into one table of numbers, which a
//! request's sizes can fill quickly.

use std::collections::HashMap;
use std::ops::Range;

use tindra_backend::{Error, Result};
use tindra_ir::{Bindings, Dim};
use tindra_scheduler::{DataId, Dataflow, Strategy};

use super::{Backing, Draft, DraftBuffer, DraftStep};
use crate::kernels::Extent;
use crate::lower::view::View;
use crate::program::{Buffer, Location, Segment, Task};

/// The most elements that a buffer counts for when steps are ordered, so that the scheduler's sums
/// of bytes stay in range: 2⁴⁰ on a 64-bit target, and 2²⁴ on a 32-bit one.
const LARGEST_PLANNED_LENGTH: usize = 1 << (usize::BITS / 2 + 8);

/// A draft as the scheduler sees it.
struct SchedulerInput {
    flow: Dataflow,
    /// The scheduler's id for each region.
    region_data: Vec<DataId>,
    /// The scheduler's id for each step's scratch memory.
    scratch_data: Vec<DataId>,
}

impl Draft {
    /// Makes the segment. Its steps are ordered to need little memory at the `typical` sizes.
    pub fn finish(mut self, typical: &Bindings) -> Result<Segment> {
        self.drop_unread();
        self.check_describable()?;
        self.join_around_depthwise();
        self.join_projections();
        let takeovers = self.plan_takeovers();

        // Order the steps, and decide which buffers share memory.
        let SchedulerInput {
            flow,
            region_data,
            scratch_data,
        } = self.scheduler_input(typical);
        let failed =
            |error: tindra_scheduler::Error| Error::Failed(format!("cannot plan memory: {error}"));
        let order = flow.order(Strategy::MemoryAware).map_err(failed)?;
        let layout = flow.layout(&order).map_err(failed)?;

        // List the steps in that order, with their views' numbers in the table.
        let mut table = NumberTable::default();
        let mut tasks = Vec::new();
        let mut extents = Vec::new();
        let mut steps = self.take_steps();
        for id in layout.order() {
            let step = steps[id.index()].take().expect("each step is listed once");
            let first_extent = extents.len();
            for view in step.operands() {
                extents.push(self.extent_of(view, &mut table));
            }
            tasks.push(Task {
                step: step.step,
                kernel: step.kernel,
                extents: first_extent..extents.len(),
                inputs: step.inputs.len(),
                scratch: scratch_data[id.index()],
            });
        }

        // Each buffer has one region that is all of it, and those come in the buffers' order.
        let whole_regions = (0..self.regions.len()).filter(|&k| self.regions[k].within.is_none());
        let mut buffers = Vec::new();
        for (buffer, region) in self.buffers.into_iter().zip(whole_regions) {
            buffers.push(buffer.finish(region_data[region], &mut table));
        }

        Ok(Segment {
            tasks,
            extents,
            buffers,
            template: table.template,
            sizes: table.sizes,
            blanks: table.blanks,
            expectations: self.expectations,
            takeovers,
            flow,
            layout,
        })
    }

    /// Removes all steps, as a list from which single ones can be taken.
    pub(super) fn take_steps(&mut self) -> Vec<Option<DraftStep>> {
        std::mem::take(&mut self.steps)
            .into_iter()
            .map(Some)
            .collect()
    }

    /// Keeps the steps that lead to an output, and those that the interpreter runs, which may have
    /// effects.
    fn drop_unread(&mut self) {
        let is_output = |buffer: &DraftBuffer| matches!(buffer.backing, Backing::Output(..));
        let mut is_needed: Vec<bool> = self.buffers.iter().map(is_output).collect();
        let mut kept = Vec::new();
        for step in std::mem::take(&mut self.steps).into_iter().rev() {
            let writes_needed = step
                .outputs
                .iter()
                .any(|view| is_needed[self.buffer_index(view)]);
            if writes_needed || step.step.is_fallback() {
                // Its outputs count too. If a buffer is used at all, every part of it must be
                // written, since a reader of the buffer may wait for any.
                for view in step.operands() {
                    is_needed[self.buffer_index(view)] = true;
                }
                kept.push(step);
            }
        }
        kept.reverse();
        self.steps = kept;
    }

    /// Fails if an offset, a stride or a length has become unknown. They are longer expressions
    /// than the sizes that they follow from, and a [`Dim`] gives up on one that is too long.
    fn check_describable(&self) -> Result<()> {
        let too_intricate = |label: &str| {
            Error::Unsupported(format!(
                "the sizes at {label:?} are too large or too intricate to plan for; \
                 export the model with fewer dynamic axes"
            ))
        };
        for step in &self.steps {
            if step.operands().flat_map(View::numbers).any(Dim::is_unknown) {
                return Err(too_intricate(step.step.label()));
            }
        }
        for buffer in &self.buffers {
            if buffer.length.is_unknown() {
                return Err(too_intricate(&buffer.label));
            }
        }
        Ok(())
    }

    /// Tells the scheduler of each region, and of what each step reads and writes.
    fn scheduler_input(&self, typical: &Bindings) -> SchedulerInput {
        let mut flow = Dataflow::new();
        let mut region_data = Vec::<DataId>::new();
        for region in &self.regions {
            let buffer = &self.buffers[region.buffer];
            let data = match (region.within, &buffer.backing) {
                (Some(whole), _) => flow.part(region_data[whole.0]),
                (None, Backing::Arena) => {
                    let length = typical.size(&buffer.length).unwrap_or(0);
                    let element_bytes = buffer.dtype.bits() / 8;
                    flow.data(length.min(LARGEST_PLANNED_LENGTH) * element_bytes)
                }
                (None, _) => flow.external(),
            };
            region_data.push(data);
        }

        let data_of = |view: &View| region_data[view.region.0];
        let is_planned = |view: &&View| !matches!(self.buffer_of(view).backing, Backing::Kernel);
        let mut scratch_data = Vec::new();
        for step in &self.steps {
            let reads = step.inputs.iter().chain(&step.waits_for);
            let reads = reads.filter(is_planned).map(data_of);
            let writes = step.outputs.iter().map(data_of);
            let id = flow.step(reads, writes);
            for &input in &step.overwritable {
                flow.allow_in_place(data_of(&step.outputs[0]), data_of(&step.inputs[input]));
            }
            // The size of the scratch is known only with a request's sizes and threads.
            scratch_data.push(flow.scratch(id, 0));
        }
        SchedulerInput {
            flow,
            region_data,
            scratch_data,
        }
    }

    /// Appends a view's numbers to the table, and returns the entry by which a kernel finds them.
    fn extent_of(&self, view: &View, table: &mut NumberTable) -> Extent {
        Extent {
            buffer: self.buffer_index(view) as u32,
            first_number: table.push(view.numbers()).start as u32,
            rank: view.rank() as u16,
            element_bytes: (view.dtype.bits() / 8) as u16,
        }
    }
}

impl DraftBuffer {
    /// The buffer as a segment has it, with its sizes in the table. `data` is the scheduler's id.
    fn finish(self, data: DataId, table: &mut NumberTable) -> Buffer {
        let location = match self.backing {
            Backing::Arena => Location::Arena(data),
            Backing::Kernel => Location::Kernel,
            Backing::Constant(block) => Location::Constant(block),
            Backing::InOutput(output) => Location::InOutput(output),
            Backing::Input(register) => Location::Input(register),
            Backing::Output(register, shape) => Location::Output(register, table.push(&shape)),
        };
        let length = table.push([&self.length]).start;
        Buffer {
            location,
            dtype: self.dtype,
            length,
            label: self.label,
        }
    }
}

/// A table of numbers, with blanks where they depend on symbols.
#[derive(Default)]
struct NumberTable {
    /// The numbers, with 0 in each blank.
    template: Vec<usize>,
    /// The distinct expressions that fill the blanks, so that a request evaluates each just once.
    sizes: Vec<Dim>,
    /// A position in `template`, and the index in `sizes` of what belongs there.
    blanks: Vec<(u32, u32)>,
    /// The inverse of `sizes`.
    index_of: HashMap<Dim, u32>,
}

impl NumberTable {
    /// Appends numbers, and returns their positions.
    fn push<'d>(&mut self, dims: impl IntoIterator<Item = &'d Dim>) -> Range<usize> {
        let start = self.template.len();
        for dim in dims {
            match dim.size() {
                Some(number) => self.template.push(number),
                None => self.push_blank(dim),
            }
        }
        start..self.template.len()
    }

    fn push_blank(&mut self, dim: &Dim) {
        let index = *self.index_of.entry(dim.clone()).or_insert_with(|| {
            self.sizes.push(dim.clone());
            self.sizes.len() as u32 - 1
        });
        self.blanks.push((self.template.len() as u32, index));
        self.template.push(0);
    }
}
