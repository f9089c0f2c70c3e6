use std::{fmt, sync::Arc};

use super::properties::Schema;
use crate::Tensor;

/// A callback that sees a tensor each time its node runs, possibly on several threads at once.
#[derive(Clone)]
pub struct Probe(Arc<dyn Fn(&Tensor) + Send + Sync>);

impl Probe {
    pub(super) const SCHEMA: Schema<'static> = Schema::new("Probe", 1..=1).with_effect();

    /// Wraps the callback.
    pub fn new(callback: impl Fn(&Tensor) + Send + Sync + 'static) -> Self {
        Self(Arc::new(callback))
    }

    /// Calls it.
    pub fn observe(&self, tensor: &Tensor) {
        (self.0)(tensor);
    }
}

impl PartialEq for Probe {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<callback>")
    }
}
