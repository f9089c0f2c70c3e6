//! What a backend declares, and how cases are judged against that.

use std::any::Any;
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
const CASE_TIMEOUT: Duration = Duration::from_secs(300);

/// The name under which a pattern that matches no case is reported.
const PATTERNS_CASE: &str = "declarations_match_cases";

#[derive(Clone)]
enum Expectation {
    /// It passes on the backend's own kernels.
    Native,
    /// It passes, perhaps through fallback steps.
    Fallback,
    /// It fails, for this reason.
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

    /// Declares a *gap*: cases that the backend refuses or fails. They show as ignored, and one
    /// that passes is an error.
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
        trials.push(Trial::test(PATTERNS_CASE, move || {
            Ok(suite.check_patterns()?)
        }));
        libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
    }

    /// Runs the cases that match `pattern`, one after another, and returns those that did not go as
    /// declared.
    pub fn failures(&self, pattern: &str) -> Vec<Failure> {
        let mut chosen = cases::all();
        chosen.retain(|case| selects(pattern, &case.name));
        let is_unmatched = chosen.is_empty();

        let mut failures = Vec::new();
        for case in chosen {
            let name = case.name.clone();
            if let Err(message) = self.judge(case) {
                failures.push(Failure {
                    case: name,
                    message,
                });
            }
        }

        // A pattern that matches nothing is probably misspelt, and must not pass for a success.
        let mut patterns_match = self.check_patterns();
        if patterns_match.is_ok() && is_unmatched {
            patterns_match = Err(format!("no case matches {pattern:?}"));
        }
        if let Err(message) = patterns_match {
            failures.push(Failure {
                case: PATTERNS_CASE.into(),
                message,
            });
        }
        failures
    }

    /// Fails if a declaration matches no case.
    fn check_patterns(&self) -> Result<(), String> {
        let cases = cases::all();
        let expectation_patterns = self.expectations.iter().map(|(pattern, _)| pattern);
        let tolerance_patterns = self.tolerances.iter().map(|(pattern, _)| pattern);
        for pattern in expectation_patterns.chain(tolerance_patterns) {
            if !cases.iter().any(|case| selects(pattern, &case.name)) {
                return Err(format!(
                    "no case matches {pattern:?}; `-- --list` shows their names"
                ));
            }
        }
        Ok(())
    }

    /// Runs a case, and fails unless it goes as declared. A confirmed gap gives its reason.
    fn judge(&self, case: Case) -> Result<Option<String>, String> {
        let expectation = last_match(&self.expectations, &case.name).unwrap_or(Expectation::Native);
        let subject = Subject {
            make_device: self.make_device.clone(),
            tolerance: last_match(&self.tolerances, &case.name),
            may_fall_back: matches!(expectation, Expectation::Fallback),
        };
        match (run_isolated(case, subject), expectation) {
            (Ok(()), Expectation::Gap(why)) => {
                Err(format!("it passes, but is declared a gap ({why})"))
            }
            (Err(_), Expectation::Gap(why)) => Ok(Some(why)),
            (Ok(()), _) => Ok(None),
            (Err(message), _) => Err(message),
        }
    }
}

/// Each line has a case's name, and the one that it had in release 0.1.0. Users' patterns may still
/// spell that.
const FORMER_NAMES: &str = include_str!("former_names.txt");

/// Whether the pattern matches the case's name, or its former one.
fn selects(pattern: &str, case: &str) -> bool {
    let mut renamed = FORMER_NAMES.lines().filter_map(|line| line.split_once(' '));
    matches(pattern, case) || renamed.any(|(name, former)| name == case && matches(pattern, former))
}

/// Runs a case on a thread of its own, so that neither a panic nor a hang takes the suite with it.
fn run_isolated(case: Case, subject: Subject) -> Result<(), String> {
    let (send, receive) = mpsc::channel();
    let thread = std::thread::Builder::new()
        .name(case.name)
        .spawn(move || _ = send.send((case.check)(&subject)));
    let thread = thread.map_err(|error| error.to_string())?;
    match receive.recv_timeout(CASE_TIMEOUT) {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(RecvTimeoutError::Timeout) => Err(format!("it did not end within {CASE_TIMEOUT:?}")),
        // The thread ended without sending an outcome, so it panicked.
        Err(RecvTimeoutError::Disconnected) => {
            let payload = thread.join().err();
            let message = payload.as_deref().and_then(panic_message);
            Err(message.unwrap_or("it panicked").to_owned())
        }
    }
}

/// A panic carries a `String` if its message was formatted, and a `&str` if that was a literal.
fn panic_message(payload: &(dyn Any + Send)) -> Option<&str> {
    match payload.downcast_ref::<String>() {
        Some(message) => Some(message),
        None => payload.downcast_ref::<&str>().copied(),
    }
}

fn last_match<T: Clone>(rules: &[(String, T)], name: &str) -> Option<T> {
    rules
        .iter()
        .rfind(|(pattern, _)| selects(pattern, name))
        .map(|(_, rule)| rule.clone())
}

/// Whether `name` fits `pattern`, in which `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(after_prefix) = name.strip_prefix(prefix) else {
        return false;
    };
    let Some(mut unmatched) = after_prefix.strip_suffix(suffix) else {
        return false;
    };
    // The parts between the stars must occur in their order.
    for part in middle.split('*') {
        let Some((_, after_part)) = unmatched.split_once(part) else {
            return false;
        };
        unmatched = after_part;
    }
    true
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

#[test]
fn a_pattern_still_selects_a_case_by_its_former_name() {
    let cases = cases::all();
    for (name, former) in FORMER_NAMES.lines().filter_map(|line| line.split_once(' ')) {
        let selected = cases.iter().filter(|case| selects(former, &case.name));
        assert_eq!(selected.map(|case| &case.name).collect::<Vec<_>>(), [name]);
    }
    assert!(selects(
        "host::h15_*",
        "host::removal_lets_accepted_requests_finish"
    ));
}
