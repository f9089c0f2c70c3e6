//! The host's promises, kept on the device under test.

mod admission;
mod faults;
mod lifecycle;
mod requests;
mod stopping;

pub(super) fn cases() -> Vec<super::Case> {
    [
        lifecycle::cases,
        requests::cases,
        admission::cases,
        stopping::cases,
        faults::cases,
    ]
    .into_iter()
    .flat_map(|all| all())
    .collect()
}
