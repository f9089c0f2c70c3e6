//! The caller's description of a computation: steps, and the data that they read and write.

use std::fmt;

use crate::lists::Lists;

/// A step of a [`Dataflow`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StepId(pub(crate) usize);

/// A piece of data in a [`Dataflow`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DataId(pub(crate) usize);

impl StepId {
    /// Steps are numbered from 0, in the order in which they were added.
    pub fn index(self) -> usize {
        self.0
    }
}

impl DataId {
    /// Data of all kinds is numbered from 0, in the order in which it was added.
    pub fn index(self) -> usize {
        self.0
    }
}

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}", self.0)
    }
}

impl fmt::Display for DataId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "data {}", self.0)
    }
}

/// Where a piece of data keeps its bytes. An index names other data, which was added earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    /// In arena space of its own.
    Owned { bytes: usize },
    /// Outside the arena.
    External,
    /// In all the bytes of its base.
    View(usize),
    /// In some of the bytes of its base.
    Slice(usize),
    /// In a region of a whole, which is complete once all its parts are written.
    Part(usize),
}

/// Steps and the data between them. A step waits for the writers of what it reads; steps may be
/// added in any order.
///
/// Building never fails: a mistake is reported by [`order`](Self::order) or
/// [`layout`](Self::layout).
#[derive(Clone, Debug, Default)]
pub struct Dataflow {
    /// By data.
    pub(crate) storage: Vec<Storage>,
    /// By step: the data that it reads.
    pub(crate) reads: Lists<usize>,
    /// By step: the data that it writes.
    pub(crate) writes: Lists<usize>,
    /// `(step, data)`
    pub(crate) scratch: Vec<(usize, usize)>,
    /// `(result, target)`
    pub(crate) in_place: Vec<(usize, usize)>,
    /// `(earlier, later)`
    pub(crate) sequences: Vec<(usize, usize)>,
    /// The data that must outlive the last step.
    pub(crate) kept: Vec<usize>,
}

impl Dataflow {
    /// An empty computation.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds data that lives in the arena from its first write to its last read. The nominal size
    /// guides the order; the real one comes with each [`bind`](crate::Layout::bind).
    pub fn data(&mut self, nominal_bytes: usize) -> DataId {
        self.add(Storage::Owned {
            bytes: nominal_bytes,
        })
    }

    /// Adds data that takes no arena space and is never overwritten: an input, a constant or an
    /// output.
    pub fn external(&mut self) -> DataId {
        self.add(Storage::External)
    }

    /// Adds another name for all the bytes of `base`, as a reshape does. It keeps `base` alive. It
    /// needs no writer; a step that lists it as written must not change the bytes.
    pub fn view(&mut self, base: DataId) -> DataId {
        self.add(Storage::View(base.0))
    }

    /// Like [`view`](Self::view), for only some of the bytes, or with other strides. It is never
    /// overwritten in place.
    pub fn slice(&mut self, base: DataId) -> DataId {
        self.add(Storage::Slice(base.0))
    }

    /// Adds a region of `whole` with a writer of its own, such as an operand of a concatenation. A
    /// reader of `whole` waits for all its parts; a reader of the part waits for that part alone.
    /// Parts nest. The caller keeps them apart within `whole`.
    pub fn part(&mut self, whole: DataId) -> DataId {
        // A part of a view is a part of the data behind the view. Only another dataflow's id can
        // have a base that is not older, and following that might never end.
        let mut whole = whole.0;
        while let Some(&(Storage::View(base) | Storage::Slice(base))) = self.storage.get(whole)
            && base < whole
        {
            whole = base;
        }
        self.add(Storage::Part(whole))
    }

    /// Adds a step. The order of `reads` is the left-to-right order of its operands.
    pub fn step(
        &mut self,
        reads: impl IntoIterator<Item = DataId>,
        writes: impl IntoIterator<Item = DataId>,
    ) -> StepId {
        self.reads.push(reads.into_iter().map(DataId::index));
        self.writes.push(writes.into_iter().map(DataId::index));
        StepId(self.reads.len() - 1)
    }

    /// Adds arena data that lives only while `step` runs.
    pub fn scratch(&mut self, step: StepId, nominal_bytes: usize) -> DataId {
        let data = self.data(nominal_bytes);
        self.scratch.push((step.0, data.0));
        data
    }

    /// Lets the step that writes `result` put it over its operand `target`. Of several offers for
    /// one result, the first sound one is granted;
    /// [`Layout::overwritten_by`](crate::Layout::overwritten_by) tells which.
    ///
    /// An offer is sound if `result` is plain [`data`](Self::data) with one writer and no parts,
    /// `target` is plain data of the same nominal size or a view of such, the step reads that
    /// buffer through exactly one operand, and every other reader of the buffer has finished.
    pub fn allow_in_place(&mut self, result: DataId, target: DataId) {
        self.in_place.push((result.0, target.0));
    }

    /// Makes `later` wait for `earlier`, though no data passes between them.
    pub fn sequence(&mut self, earlier: StepId, later: StepId) {
        self.sequences.push((earlier.0, later.0));
    }

    /// Keeps `data` intact until the last step has finished.
    pub fn keep(&mut self, data: DataId) {
        self.kept.push(data.0);
    }

    /// Every step, in the order in which they were added.
    pub fn steps(&self) -> impl ExactSizeIterator<Item = StepId> + use<> {
        (0..self.reads.len()).map(StepId)
    }

    /// The size that `data` was added with, or 0 if it has no space of its own in the arena.
    pub fn nominal_bytes(&self, data: DataId) -> usize {
        match self.storage.get(data.0) {
            Some(Storage::Owned { bytes }) => *bytes,
            _ => 0,
        }
    }

    /// Whether every id that the caller gave could have come from this dataflow.
    pub(crate) fn owns_all_ids(&self) -> bool {
        let is_data = |id: usize| id < self.storage.len();
        let is_step = |id: usize| id < self.reads.len();
        let base_is_older = |(id, storage): (usize, &Storage)| match *storage {
            Storage::View(base) | Storage::Slice(base) | Storage::Part(base) => base < id,
            Storage::Owned { .. } | Storage::External => true,
        };
        let mut accesses = self.reads.pairs().chain(self.writes.pairs());
        let mut in_place = self.in_place.iter();
        let mut sequences = self.sequences.iter();
        self.storage.iter().enumerate().all(base_is_older)
            && accesses.all(|(_, &id)| is_data(id))
            && self.scratch.iter().all(|&(step, _)| is_step(step))
            && in_place.all(|&(result, target)| is_data(result) && is_data(target))
            && sequences.all(|&(earlier, later)| is_step(earlier) && is_step(later))
            && self.kept.iter().all(|&id| is_data(id))
    }

    fn add(&mut self, storage: Storage) -> DataId {
        self.storage.push(storage);
        DataId(self.storage.len() - 1)
    }
}
