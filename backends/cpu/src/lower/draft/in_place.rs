//! Lets an update of a large tensor cost only what it changes, even if the tensor comes from an
//! earlier stage and goes to a later one, as what a loop carries does.
//!
//! The output then *takes over* the input's tensor. Whether it can is known only at run time, since
//! something else may still hold that. So the kernels copy the input unless it is in place already.

use super::{Backing, Draft};
use crate::lower::view::View;
use crate::program::Takeover;

impl Draft {
    /// Says that the latest step's output is its first input with some elements changed.
    pub fn allow_updating(&mut self) {
        self.allow_overwriting(0);
        let step = self.steps.last_mut().expect("there is a step");
        step.is_update = step.overwritable.contains(&0);
    }

    /// Says that `first` is copied to the start of `whole`, of which it is the first rows.
    pub fn allow_appending(&mut self, first: &View, whole: &View) {
        let fills_buffer = |view: &View| {
            view.is_row_major() && view.offset.is(0) && self.buffer_of(view).length == view.count()
        };
        if first.dtype == whole.dtype && fills_buffer(first) && fills_buffer(whole) {
            self.appends.push(Takeover {
                input: self.buffer_index(first),
                output: self.buffer_index(whole),
            });
        }
    }

    /// Goes back from each output through the updates that lead to it. The buffers between them
    /// move into the output, and an input at their start may be taken over.
    pub(super) fn plan_takeovers(&mut self) -> Vec<Takeover> {
        let users = self.users();
        let mut takeovers = Vec::new();
        for index in (0..self.steps.len()).rev() {
            let step = &self.steps[index];
            if !step.is_update {
                continue;
            }
            let source = self.buffer_index(&step.inputs[0]);
            let target = self.buffer_index(&step.outputs[0]);
            let output = match self.buffers[target].backing {
                Backing::Output(..) => target,
                Backing::InOutput(output) => output,
                _ => continue,
            };

            // All else that uses the source must be able to run first.
            let (_, others) = users[source].split_last().expect("this step uses it");
            let can_precede =
                |&other: &usize| other < index && !self.steps[other].outputs.is_empty();
            let is_last = users[source].last() == Some(&index);
            if !is_last || !others.iter().all(can_precede) {
                continue;
            }
            match self.buffers[source].backing {
                Backing::Arena => self.buffers[source].backing = Backing::InOutput(output),
                Backing::Input(_) => takeovers.push(Takeover {
                    input: source,
                    output,
                }),
                _ => continue,
            }
            let results = others.iter().map(|&k| self.steps[k].outputs[0].clone());
            self.steps[index].waits_for = results.collect();
        }

        // Appending changes none of the input, so its other readers may run at any time.
        for append in std::mem::take(&mut self.appends) {
            let is_input = matches!(self.buffers[append.input].backing, Backing::Input(_));
            let is_output = matches!(self.buffers[append.output].backing, Backing::Output(..));
            let is_free = takeovers.iter().all(|other| other.input != append.input);
            if is_input && is_output && is_free {
                takeovers.push(append);
            }
        }
        takeovers
    }
}
