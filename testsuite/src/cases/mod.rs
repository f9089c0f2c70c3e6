//! Every case. One fails by returning an error or by panicking.

use std::sync::Arc;

use tindra_backend::device::Device;
use tindra_ir::Graph;

use crate::compare::Tolerance;

/// Lists functions as cases under their own names.
macro_rules! cases {
    ($group:literal: $($check:ident),* $(,)?) => {
        pub(super) fn cases() -> Vec<$crate::cases::Case> {
            vec![$($crate::cases::Case::new(concat!($group, "::", stringify!($check)), $check)),*]
        }
    };
}

mod classical;
mod device;
mod host;
mod operators;
mod parallel;
mod partitions;
mod state;

/// The result of a case, or of a step within one.
pub(crate) type Checked<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub(crate) type MakeDevice = Arc<dyn Fn(&str) -> Arc<dyn Device> + Send + Sync>;

/// What is under test, and what it has declared for one case.
pub(crate) struct Subject {
    pub(crate) make_device: MakeDevice,
    pub(crate) tolerance: Option<Tolerance>,
    pub(crate) may_fall_back: bool,
}

impl Subject {
    /// For the operators that a backend need not have.
    fn supports(&self, graph: &Graph) -> bool {
        let backend = (self.make_device)("probe").backend();
        !backend.wants_fixed_shapes()
            && graph
                .nodes()
                .all(|node| backend.supports(graph, node).is_ok())
    }
}

pub(crate) struct Case {
    pub(crate) name: String,
    pub(crate) check: Box<dyn FnOnce(&Subject) -> Checked + Send>,
}

impl Case {
    fn new(
        name: impl Into<String>,
        check: impl FnOnce(&Subject) -> Checked + Send + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            check: Box::new(check),
        }
    }
}

pub(crate) fn all() -> Vec<Case> {
    [
        operators::cases,
        device::cases,
        host::cases,
        partitions::cases,
        parallel::cases,
        state::cases,
        classical::cases,
    ]
    .into_iter()
    .flat_map(|cases| cases())
    .collect()
}
