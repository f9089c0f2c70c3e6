//! What a backend declares, and how cases are judged against that.

use std::fmt;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use libtest_mimic::{Arguments, Completion, Trial};
use tindra_backend::Backend;
use tindra_backend::device::{Device, LocalDevice};

use crate::cases::{self, Case, MakeDevice, Subject};
use crate::compare::Tolerance;

/// A case that takes longer is taken to hang.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone)]
enum Expectation {
    Native,
    Fallback,
    Gap(String),
}

/// The conformance suite, set up for one backend or device.
///
/// Cases are chosen by patterns over their names, in which `*` stands for any text. Where several
/// declarations match a case, the last holds. A declaration that matches no case is an error.
#[derive(Clone)]
#[must_use]
pub struct Suite {
    make_device: MakeDevice,
    expectations: Vec<(String, Expectation)>,
    tolerances: Vec<(String, Tolerance)>,
}

/// A case that did not go as declared.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The case's name.
    pub case: String,
    /// What went wrong.
    pub message: String,
}

impl Suite {
    /// For a blocking backend, on [`LocalDevice`]s.
    pub fn for_backend(backend: impl Backend + 'static) -> Self {
        let backend: Arc<dyn Backend> = Arc::new(backend);
        Self::for_device(move |name| LocalDevice::new(name, backend.clone()))
    }

    /// For a device. `make` gives a new one of that name, with nothing on it; cases use up to five
    /// at once.
    pub fn for_device<D: Device>(make: impl Fn(&str) -> D + Send + Sync + 'static) -> Self {
        let make_device = Arc::new(move |name: &str| Arc::new(make(name)) as Arc<dyn Device>);
        Self {
            make_device,
            expectations: Vec::new(),
            tolerances: Vec::new(),
        }
    }

    /// Declares cases that the backend refuses or fails. They show as ignored, and one that passes
    /// is an error.
    pub fn with_gap(self, pattern: &str, reason: &str) -> Self {
        self.expect(pattern, Expectation::Gap(reason.to_owned()))
    }

    /// Lets cases pass through steps that are [marked as
    /// fallbacks](tindra_backend::Step::with_fallback).
    pub fn with_fallback(self, pattern: &str) -> Self {
        self.expect(pattern, Expectation::Fallback)
    }

    /// Requires cases to pass on the backend's own code, as by default: for exceptions to an
    /// earlier declaration.
    pub fn with_native(self, pattern: &str) -> Self {
        self.expect(pattern, Expectation::Native)
    }

    fn expect(mut self, pattern: &str, expectation: Expectation) -> Self {
        self.expectations.push((pattern.to_owned(), expectation));
        self
    }

    /// Lets a float in these operator cases differ from the interpreter's by
    /// `absolute + relative * |expected|`.
    ///
    /// By default both are 1e-5 for `f32`, 1e-10 for `f64`, 2e-3 for `f16` and 2e-2 for `bf16`.
    /// Other types must be equal.
    pub fn with_tolerance(mut self, pattern: &str, relative: f64, absolute: f64) -> Self {
        self.tolerances
            .push((pattern.to_owned(), Tolerance { relative, absolute }));
        self
    }

    /// Runs the cases as `cargo test` would, with its command line for choosing and listing them.
    pub fn run(self) -> ExitCode {
        let suite = Arc::new(self);
        let trial = |case: Case| {
            let suite = suite.clone();
            Trial::ignorable_test(case.name.clone(), move || match suite.judge(case) {
                Ok(None) => Ok(Completion::Completed),
                Ok(Some(gap)) => Ok(Completion::ignored_with(gap)),
                Err(message) => Err(message.into()),
            })
        };
        let mut trials: Vec<_> = cases::all().into_iter().map(trial).collect();
        trials.push(Trial::test("declarations_match_cases", move || {
            Ok(suite.check_patterns()?)
        }));
        libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
    }

    /// Runs the cases that match `pattern`, one after another, and returns those that did not go as
    /// declared.
    pub fn failures(&self, pattern: &str) -> Vec<Failure> {
        let chosen = cases::all()
            .into_iter()
            .filter(|case| matches(pattern, &case.name));
        let mut verdicts: Vec<_> = chosen
            .map(|case| (case.name.clone(), self.judge(case).err()))
            .collect();
        let unmatched = verdicts
            .is_empty()
            .then(|| format!("no case matches {pattern:?}"));
        verdicts.push((
            "declarations_match_cases".into(),
            self.check_patterns().err().or(unmatched),
        ));
        verdicts
            .into_iter()
            .filter_map(|(case, message)| {
                Some(Failure {
                    case,
                    message: message?,
                })
            })
            .collect()
    }

    fn check_patterns(&self) -> Result<(), String> {
        let cases = cases::all();
        let mut patterns = self
            .expectations
            .iter()
            .map(|rule| &rule.0)
            .chain(self.tolerances.iter().map(|rule| &rule.0));
        match patterns.find(|pattern| !cases.iter().any(|case| matches(pattern, &case.name))) {
            Some(pattern) => Err(format!(
                "no case matches {pattern:?}; `-- --list` shows their names"
            )),
            None => Ok(()),
        }
    }

    /// Gives the reason for a gap that the case confirms.
    fn judge(&self, case: Case) -> Result<Option<String>, String> {
        let expectation = last_match(&self.expectations, &case.name).unwrap_or(Expectation::Native);
        let subject = Subject {
            make_device: self.make_device.clone(),
            tolerance: last_match(&self.tolerances, &case.name),
            may_fall_back: matches!(expectation, Expectation::Fallback),
        };
        match (attempt(case, subject), expectation) {
            (Ok(()), Expectation::Gap(why)) => {
                Err(format!("it passes, but is declared a gap ({why})"))
            }
            (Err(_), Expectation::Gap(why)) => Ok(Some(why)),
            (outcome, _) => outcome.map(|()| None),
        }
    }
}

/// Runs a case on a thread of its own, so that neither a panic nor a hang takes the suite with it.
fn attempt(case: Case, subject: Subject) -> Result<(), String> {
    let (send, receive) = mpsc::channel();
    let thread = std::thread::Builder::new()
        .name(case.name)
        .spawn(move || _ = send.send((case.check)(&subject)));
    let thread = thread.map_err(|error| error.to_string())?;
    match receive.recv_timeout(PATIENCE) {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(RecvTimeoutError::Timeout) => Err(format!("it did not end within {PATIENCE:?}")),
        Err(RecvTimeoutError::Disconnected) => {
            let panic = thread.join().err();
            let message = panic.as_ref().and_then(|panic| {
                panic
                    .downcast_ref::<String>()
                    .map(String::as_str)
                    .or_else(|| panic.downcast_ref().copied())
            });
            Err(message.unwrap_or("it panicked").to_owned())
        }
    }
}

fn last_match<T: Clone>(rules: &[(String, T)], name: &str) -> Option<T> {
    rules
        .iter()
        .rfind(|(pattern, _)| matches(pattern, name))
        .map(|(_, rule)| rule.clone())
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name
        .strip_prefix(first)
        .and_then(|name| name.strip_suffix(last));
    between
        .and_then(|text| {
            middle
                .split('*')
                .try_fold(text, |text, part| Some(text.split_once(part)?.1))
        })
        .is_some()
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Suite").finish_non_exhaustive()
    }
}

#[test]
fn stars_stand_for_any_text() {
    for pattern in [
        "*", "a::b::c", "a::*", "*::c", "*::b::*", "a*b*c", "a::b::c*",
    ] {
        assert!(matches(pattern, "a::b::c"), "{pattern}");
    }
    for pattern in ["", "a", "b*", "*b", "a*c*b*", "a::b*b::c"] {
        assert!(!matches(pattern, "a::b::c"), "{pattern}");
    }
}
