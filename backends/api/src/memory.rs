use std::ops::{Range, RangeInclusive};

/// The memory that a program needs, beside its requests' inputs and outputs.
///
/// The *arena* is the one block of memory in which a request keeps its intermediates and scratch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    constants: usize,
    arena: usize,
    buffers: Vec<PlannedBuffer>,
}

impl Memory {
    /// `constants` bytes held once, and `arena` bytes of intermediates and scratch for each running
    /// request.
    pub fn new(constants: usize, arena: usize) -> Self {
        Self {
            constants,
            arena,
            buffers: Vec::new(),
        }
    }

    /// Adds the arena's plan, for those who draw or check it.
    #[must_use]
    pub fn with_buffers(self, buffers: Vec<PlannedBuffer>) -> Self {
        Self { buffers, ..self }
    }

    /// The bytes of weights, as the program holds them.
    pub fn constants(&self) -> usize {
        self.constants
    }

    /// The bytes of intermediates and scratch for one request.
    pub fn arena(&self) -> usize {
        self.arena
    }

    /// What lies where in the arena; empty if the backend does not say.
    pub fn buffers(&self) -> &[PlannedBuffer] {
        &self.buffers
    }
}

/// A stretch of the arena, and the steps during which it is in use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlannedBuffer {
    label: String,
    bytes: Range<usize>,
    steps: RangeInclusive<usize>,
}

impl PlannedBuffer {
    /// A buffer that is first written by the first of `steps` and last read by the last.
    pub fn new(label: &str, bytes: Range<usize>, steps: RangeInclusive<usize>) -> Self {
        Self {
            label: label.to_owned(),
            bytes,
            steps,
        }
    }

    /// What it holds.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// Its place in the arena.
    pub fn bytes(&self) -> Range<usize> {
        self.bytes.clone()
    }

    /// Its lifetime, as indices into [`Program::steps`](crate::Program::steps).
    pub fn steps(&self) -> RangeInclusive<usize> {
        self.steps.clone()
    }
}
