//! Graphs cut over several devices.

mod executor;
mod modes;
mod random_graphs;
mod validation;

pub(super) fn cases() -> Vec<super::Case> {
    [
        executor::cases,
        modes::cases,
        validation::cases,
        random_graphs::cases,
    ]
    .into_iter()
    .flat_map(|all| all())
    .collect()
}
