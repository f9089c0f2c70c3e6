//! Gives a segment one request's sizes: fills in its numbers, checks all that the kernels rely on,
//! and has the scheduler place its buffers. Only the latest binding is kept, and making the next
//! allocates nothing.

use tindra_backend::{Error, PlannedBuffer, Result};
use tindra_ir::Bindings;
use tindra_scheduler::{DataId, Offsets};

use super::{Expectation, Location, Segment, Task};
use crate::kernels::{Operands, Scratch};
use crate::memory::REDZONE;

/// A segment at one set of sizes.
#[derive(Default)]
pub struct SegmentBinding {
    /// The thread count that all this holds for; 0 while it holds for none.
    threads: usize,
    sizes: Vec<usize>,
    /// Every offset, size and stride of the operands.
    pub numbers: Vec<usize>,
    /// For each task, its scratch, or `None` if it has nothing to write.
    pub scratch: Vec<Option<Scratch>>,
    /// By the scheduler's id.
    bytes: Vec<usize>,
    pub placement: Offsets,
}

fn too_large(what: String) -> Error {
    tindra_ir::Error::TooLarge(what).into()
}

impl Expectation {
    fn check(&self, sizes: &Bindings) -> Result<()> {
        let evaluate = |dim| {
            sizes
                .evaluate(dim)
                .map_err(|error| Error::from(error).at(&self.place))
        };
        let holds = |sizes: &Bindings| match (sizes.value(&self.size), sizes.value(&self.wanted)) {
            (Some(size), Some(wanted)) => size == wanted || (self.may_be_one && size == 1),
            _ => false,
        };
        if holds(sizes) {
            return Ok(());
        }
        if let Some(advice) = sizes.advise(&[&self.size, &self.wanted], &holds) {
            return Err(Error::invalid(advice).at(&self.place));
        }
        let size = evaluate(&self.size)?;
        let wanted = evaluate(&self.wanted)?;
        Err(Error::invalid(format!(
            "{}: size {size} does not fit size {wanted}, where {sizes}",
            self.place
        )))
    }
}

impl SegmentBinding {
    /// Binds the segment anew, unless the sizes and threads are those of the last call.
    pub fn update(
        &mut self,
        segment: &Segment,
        sizes: &Bindings,
        threads: usize,
        largest_tensor: usize,
    ) -> Result<()> {
        for expectation in &segment.expectations {
            expectation.check(sizes)?;
        }
        // `threads` stays 0 if anything below fails, so that the next call starts afresh.
        let mut is_current = std::mem::take(&mut self.threads) == threads;
        self.sizes.resize(segment.sizes.len(), 0);
        for (size, dim) in self.sizes.iter_mut().zip(&segment.sizes) {
            let new = sizes.size(dim).map_err(|error| {
                let advice = sizes.advise_on_sizes(&segment.sizes);
                advice.map_or(error.into(), Error::invalid)
            })?;
            is_current &= *size == new;
            *size = new;
        }
        if !is_current {
            self.rebind(segment, threads, largest_tensor)?;
        }
        self.threads = threads;
        Ok(())
    }

    fn rebind(&mut self, segment: &Segment, threads: usize, largest_tensor: usize) -> Result<()> {
        // Fill the sizes into the operands' offsets, shapes and strides.
        if self.numbers.is_empty() {
            self.numbers.clone_from(&segment.template);
        }
        for &(position, size) in &segment.blanks {
            self.numbers[position as usize] = self.sizes[size as usize];
        }

        // Check each task, and ask its kernel how much scratch it needs.
        self.scratch.clear();
        for task in &segment.tasks {
            self.check_operands(segment, task, largest_tensor)
                .map_err(|error| error.at(task.describe()))?;
            let operands = self.operands(segment, task, &[]);
            let is_idle = !task.step.is_fallback()
                && (task.inputs..operands.len()).all(|k| operands.get(k).count() == 0);
            let scratch = (!is_idle).then(|| task.kernel.scratch(operands, threads).aligned());
            self.scratch.push(scratch);
            self.set_bytes(task.scratch, scratch.unwrap_or_default().total(threads));
        }

        // Place the scratch and the intermediates in the arena.
        for buffer in &segment.buffers {
            if let Location::Arena(data) = buffer.location {
                self.set_bytes(
                    data,
                    self.numbers[buffer.length].saturating_mul(buffer.dtype.bits() / 8),
                );
            }
        }
        let bytes = |data: DataId| self.bytes[data.index()];
        segment
            .layout
            .bind(bytes, &mut self.placement)
            .map_err(|error| too_large(error.to_string()))?;
        if cfg!(any(test, debug_assertions, feature = "check-plans")) {
            tindra_scheduler::check::plan(&segment.flow, &segment.layout, &self.placement, bytes)
                .map_err(|violation| {
                Error::Failed(format!("the memory plan is unsound: {violation}"))
            })?;
        }
        Ok(())
    }

    fn set_bytes(&mut self, data: DataId, bytes: usize) {
        self.bytes.resize(self.bytes.len().max(data.index() + 1), 0);
        self.bytes[data.index()] = bytes.saturating_add(REDZONE);
    }

    /// The guarantee behind the kernels' unsafe code: each operand lies within its buffer.
    fn check_operands(&self, segment: &Segment, task: &Task, largest_tensor: usize) -> Result<()> {
        let operands = self.operands(segment, task, &[]);
        for (k, extent) in operands.extents.iter().enumerate() {
            let operand = operands.get(k);
            let buffer = &segment.buffers[extent.buffer as usize];

            // The limit is on what we compute. An input or a constant exists already.
            let is_given = matches!(buffer.location, Location::Constant(_) | Location::Input(_));
            let limit = if is_given {
                largest_tensor
                    .max(self.numbers[buffer.length].saturating_mul(operand.element_bytes))
            } else {
                largest_tensor
            };
            if buffer
                .dtype
                .bytes_for(operand.shape)
                .is_none_or(|bytes| bytes > limit)
            {
                let (dtype, shape) = (buffer.dtype, operand.shape);
                return Err(too_large(format!(
                    "{dtype}{shape:?} exceeds the limit of {largest_tensor} bytes for one tensor"
                )));
            }

            // Follow the strides to the last element. `None` means that its index overflows.
            let reach = |end: usize, (&size, &stride): (&usize, &usize)| {
                end.checked_add((size - 1).checked_mul(stride)?)
            };
            let last = || {
                operand
                    .shape
                    .iter()
                    .zip(operand.strides)
                    .try_fold(self.numbers[extent.first_number as usize], reach)
            };
            if operand.count() > 0 && last().is_none_or(|last| last >= self.numbers[buffer.length])
            {
                return Err(Error::invalid(format!(
                    "an operand of shape {:?} reaches beyond its tensor",
                    operand.shape
                )));
            }
        }
        Ok(())
    }

    #[inline]
    pub fn operands<'a>(
        &'a self,
        segment: &'a Segment,
        task: &Task,
        buffers: &'a [*mut u8],
    ) -> Operands<'a> {
        Operands {
            extents: &segment.extents[task.extents.clone()],
            numbers: &self.numbers,
            buffers,
        }
    }

    pub fn arena_bytes(&self) -> usize {
        self.placement.arena_bytes()
    }

    /// The arena's plan, for a segment whose first task is step `first_step` of its program.
    pub fn planned_buffers(&self, segment: &Segment, first_step: usize) -> Vec<PlannedBuffer> {
        let mut labels = vec![("scratch", 0); segment.layout.buffers(&self.placement).len()];
        let held = segment
            .buffers
            .iter()
            .rev()
            .filter_map(|buffer| match buffer.location {
                Location::Arena(data) => Some((data, buffer.label.as_str())),
                _ => None,
            });
        for (data, label) in held.chain(segment.tasks.iter().map(|task| (task.scratch, "scratch")))
        {
            if let Some(index) = segment.layout.buffer_of(data) {
                labels[index] = (label, self.bytes[data.index()]);
            }
        }
        let placed = segment
            .layout
            .buffers(&self.placement)
            .zip(labels)
            .filter(|(_, (_, bytes))| *bytes > 0);
        placed
            .map(|((buffer, offset), (label, bytes))| {
                let steps = buffer.lifetime();
                let steps = first_step + steps.start as usize..=first_step + steps.end as usize - 1;
                PlannedBuffer::new(label, offset..offset + bytes, steps)
            })
            .collect()
    }
}

impl Task {
    pub fn describe(&self) -> String {
        format!("{} {:?}", self.step.operator(), self.step.label())
    }
}
