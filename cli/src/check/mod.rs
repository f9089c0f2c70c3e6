//! `tindra check`: runs cases and compares their results with the stored ones.

mod compare;

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use compare::Tolerances;
use indicatif::ProgressBar;
use tindra::{Model, ModelBuilder};

use crate::case::{self, StoredValues};
use crate::options::Options;
use crate::terminal::{explain, printable};

#[derive(clap::Args)]
pub struct Args {
    /// Cases, or folders that have cases under them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let mut cases = Vec::new();
    for path in &args.paths {
        cases.extend(find_cases(path)?);
    }
    let builder = args.options.builder(&args.options.host()?)?;
    let progress = ProgressBar::new(cases.len() as u64);
    let mut passed = 0;
    let mut failed = 0;
    let mut skipped = 0;
    let mut skipped_a_named_case = false;
    for case in &cases {
        let name = printable(&case.to_string_lossy());
        let line = match check(builder.clone(), case) {
            Ok(CaseOutcome::Passed) => {
                passed += 1;
                format!("pass {name}")
            }
            Ok(CaseOutcome::Unsupported(refusal)) => {
                skipped += 1;
                skipped_a_named_case |= args.paths.contains(case);
                format!("skip {name}: {}", explain(&refusal.into()))
            }
            Err(error) => {
                failed += 1;
                format!("FAIL {name}: {}", explain(&error))
            }
        };
        progress.suspend(|| writeln!(out, "{line}"))?;
        progress.inc(1);
    }
    progress.finish_and_clear();
    writeln!(out, "{passed} passed, {failed} failed, {skipped} skipped")?;
    ensure!(failed == 0, "{failed} of {} cases failed", cases.len());
    ensure!(
        !skipped_a_named_case,
        "a case that was named outright is unsupported"
    );
    ensure!(passed > 0, "nothing passed");
    Ok(())
}

/// The folder itself if it is a case, or else the cases under it, sorted.
fn find_cases(root: &Path) -> Result<Vec<PathBuf>> {
    ensure!(
        !root.is_file(),
        "{root:?} is a file; a case is a folder with model.onnx and test_data_set_0"
    );
    let mut pending = vec![root.to_owned()];
    let mut seen = HashSet::new();
    let mut cases = Vec::new();
    while let Some(folder) = pending.pop() {
        // Symbolic links can lead in circles.
        let resolved = folder
            .canonicalize()
            .with_context(|| format!("cannot read {folder:?}"))?;
        if !seen.insert(resolved) {
            continue;
        }
        // A case that has lost its model must fail, not vanish.
        let has_model = case::model(&folder).symlink_metadata().is_ok();
        if has_model || folder.join("test_data_set_0").is_dir() {
            cases.push(folder);
        } else {
            let entries = case::entries(&folder)?;
            pending.extend(entries.into_iter().filter(|entry| entry.is_dir()));
        }
    }
    ensure!(
        !cases.is_empty(),
        "there is no case under {root:?}; a case is a folder with model.onnx"
    );
    cases.sort();
    Ok(cases)
}

/// How a case ended, if it did not fail.
enum CaseOutcome {
    Passed,
    Unsupported(tindra::Error),
}

fn check(builder: ModelBuilder, case: &Path) -> Result<CaseOutcome> {
    let model = match builder.load(case::model(case)) {
        Err(refusal) if refusal.is_unsupported() => return Ok(CaseOutcome::Unsupported(refusal)),
        loaded => loaded?,
    };
    let settings = case.join("data.json");
    let tolerances = if settings.exists() {
        Tolerances::parse(&crate::files::read_text(&settings)?).context("data.json")?
    } else {
        Tolerances::default()
    };
    for data_set in case::data_sets(case)? {
        let name = data_set.file_name().unwrap_or_default();
        check_data_set(&model, &data_set, tolerances)
            .with_context(|| name.display().to_string())?;
    }
    Ok(CaseOutcome::Passed)
}

fn check_data_set(model: &Model, data_set: &Path, tolerances: Tolerances) -> Result<()> {
    let expected =
        StoredValues::read(data_set, "output_")?.assign(model.outputs(), std::iter::empty())?;
    let expected: HashMap<_, _> = expected.into_iter().collect();
    let inputs = StoredValues::read(data_set, "input_")?.into_inputs(model)?;
    let outputs = model.run(inputs)?;
    for (name, actual) in outputs.iter() {
        let expected = expected
            .get(name)
            .with_context(|| format!("no file holds the expected output {name:?}"))?;
        tolerances
            .compare(actual, expected)
            .with_context(|| format!("output {name:?}"))?;
    }
    Ok(())
}
