//! A partition without its graph: all that validation looks at.

/// The memory that a partition takes on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    constants: usize,
    per_slot: usize,
}

impl Footprint {
    /// `constants` bytes held once, and `per_slot` bytes of inputs, outputs and scratch for each
    /// request in flight.
    pub fn new(constants: usize, per_slot: usize) -> Self {
        Self {
            constants,
            per_slot,
        }
    }

    /// The bytes held once, however many slots and replicas there are.
    pub fn constants(&self) -> usize {
        self.constants
    }

    /// The bytes of inputs, outputs and scratch for one request.
    pub fn per_slot(&self) -> usize {
        self.per_slot
    }

    /// The bytes in all, with `slots` slots for each of `replication` instances.
    pub fn bytes(&self, slots: usize, replication: usize) -> usize {
        self.per_slot
            .saturating_mul(slots)
            .saturating_mul(replication)
            .saturating_add(self.constants)
    }
}

/// Where a partition runs, what it takes there, and which partitions feed it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outline {
    pub(crate) name: String,
    pub(crate) backend: String,
    pub(crate) logical_devices: Vec<usize>,
    pub(crate) device: Option<String>,
    pub(crate) replication: usize,
    pub(crate) footprint: Option<Footprint>,
    pub(crate) producers: Vec<usize>,
    pub(crate) entry: bool,
}

impl Outline {
    /// One instance on logical device 0, of unknown footprint, that is no entry and that nothing
    /// feeds.
    pub fn new(name: &str, backend: &str) -> Self {
        Self {
            name: name.to_owned(),
            backend: backend.to_owned(),
            logical_devices: vec![0],
            device: None,
            replication: 1,
            footprint: None,
            producers: Vec::new(),
            entry: false,
        }
    }

    /// See [`Self::logical_devices`].
    #[must_use]
    pub fn with_logical_devices(self, devices: impl IntoIterator<Item = usize>) -> Self {
        Self {
            logical_devices: devices.into_iter().collect(),
            ..self
        }
    }

    /// See [`Self::device`].
    #[must_use]
    pub fn with_device(self, name: &str) -> Self {
        Self {
            device: Some(name.to_owned()),
            ..self
        }
    }

    /// See [`Self::replication`].
    #[must_use]
    pub fn with_replication(self, replication: usize) -> Self {
        Self {
            replication,
            ..self
        }
    }

    /// See [`Self::footprint`].
    #[must_use]
    pub fn with_footprint(self, footprint: Footprint) -> Self {
        Self {
            footprint: Some(footprint),
            ..self
        }
    }

    /// See [`Self::producers`].
    #[must_use]
    pub fn with_producers(self, producers: impl IntoIterator<Item = usize>) -> Self {
        Self {
            producers: producers.into_iter().collect(),
            ..self
        }
    }

    /// See [`Self::is_entry`].
    #[must_use]
    pub fn with_entry(self, entry: bool) -> Self {
        Self { entry, ..self }
    }

    /// The partition's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its backend's name.
    pub fn backend(&self) -> &str {
        &self.backend
    }

    /// The logical devices that each hold a copy of it. Distinct logical devices are distinct
    /// physical ones.
    pub fn logical_devices(&self) -> &[usize] {
        &self.logical_devices
    }

    /// The physical device that its one logical device must be, if the user named one.
    pub fn device(&self) -> Option<&str> {
        self.device.as_deref()
    }

    /// The instances on each of its devices.
    pub fn replication(&self) -> usize {
        self.replication
    }

    /// Its memory, if that was measured.
    pub fn footprint(&self) -> Option<Footprint> {
        self.footprint
    }

    /// For each of its inputs that comes from another partition, that partition's index.
    pub fn producers(&self) -> &[usize] {
        &self.producers
    }

    /// Whether a request starts it directly.
    pub fn is_entry(&self) -> bool {
        self.entry
    }

    /// The bytes that it takes on each of its devices, or 0 if it was not measured.
    pub(crate) fn bytes(&self, slots: usize) -> usize {
        self.footprint
            .map_or(0, |footprint| footprint.bytes(slots, self.replication))
    }
}
