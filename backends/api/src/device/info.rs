/// A device's limits and abilities.
///
/// By default its memory is unlimited, its speed is unknown, it can stop a run midway, and it keeps
/// no values.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct DeviceInfo {
    memory: Option<usize>,
    can_stop: bool,
    keeps_values: bool,
    peer_inputs: Option<usize>,
    speed: Option<(f64, f64)>,
}

impl Default for DeviceInfo {
    fn default() -> Self {
        Self {
            memory: None,
            can_stop: true,
            keeps_values: false,
            peer_inputs: None,
            speed: None,
        }
    }
}

impl DeviceInfo {
    /// Limits the bytes that networks may reserve on it.
    pub fn with_memory(self, bytes: usize) -> Self {
        Self {
            memory: Some(bytes),
            ..self
        }
    }

    /// Whether a run ends at its next operator once its request is stopped. If not, it runs to its
    /// end.
    pub fn with_can_stop(self, can_stop: bool) -> Self {
        Self { can_stop, ..self }
    }

    /// Whether values can stay on it between runs, behind a [`Resident`](super::Resident).
    pub fn with_keeps_values(self, keeps_values: bool) -> Self {
        Self {
            keeps_values,
            ..self
        }
    }

    /// Limits the buffers that it can have for values from other partitions, over all slots.
    pub fn with_peer_inputs(self, limit: usize) -> Self {
        Self {
            peer_inputs: Some(limit),
            ..self
        }
    }

    /// Its peak arithmetic operations and memory bytes per second, for balancing load.
    pub fn with_speed(self, operations: f64, bytes: f64) -> Self {
        Self {
            speed: Some((operations, bytes)),
            ..self
        }
    }

    /// See [`Self::with_memory`].
    pub fn memory(&self) -> Option<usize> {
        self.memory
    }

    /// See [`Self::with_can_stop`].
    pub fn can_stop(&self) -> bool {
        self.can_stop
    }

    /// See [`Self::with_keeps_values`].
    pub fn keeps_values(&self) -> bool {
        self.keeps_values
    }

    /// See [`Self::with_peer_inputs`].
    pub fn peer_inputs(&self) -> Option<usize> {
        self.peer_inputs
    }

    /// See [`Self::with_speed`].
    pub fn speed(&self) -> Option<(f64, f64)> {
        self.speed
    }
}
