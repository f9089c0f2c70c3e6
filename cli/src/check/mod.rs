//! `tindra check`: runs cases and compares their results with the stored ones.

mod compare;

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use compare::Tolerances;
use indicatif::ProgressBar;
use tindra::{Model, ModelBuilder};

use crate::case::{self, Stored};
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
    let cases = args
        .paths
        .iter()
        .map(|path| find_cases(path))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let builder = args.options.builder(&args.options.host()?)?;
    let progress = ProgressBar::new(cases.len() as u64);
    let (mut passed, mut failed, mut skipped, mut skipped_outright) = (0, 0, 0, 0);
    for case in &cases {
        let name = printable(&case.to_string_lossy());
        let (count, line) = match check(builder.clone(), case) {
            Ok(None) => (&mut passed, format!("pass {name}")),
            Ok(Some(refusal)) => {
                skipped_outright += usize::from(args.paths.contains(case));
                (
                    &mut skipped,
                    format!("skip {name}: {}", explain(&refusal.into())),
                )
            }
            Err(error) => (&mut failed, format!("FAIL {name}: {}", explain(&error))),
        };
        *count += 1;
        progress.suspend(|| writeln!(out, "{line}"))?;
        progress.inc(1);
    }
    progress.finish_and_clear();
    writeln!(out, "{passed} passed, {failed} failed, {skipped} skipped")?;
    ensure!(failed == 0, "{failed} of {} cases failed", cases.len());
    ensure!(
        skipped_outright == 0,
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
    let (mut pending, mut seen, mut cases) = (vec![root.to_owned()], HashSet::new(), Vec::new());
    while let Some(folder) = pending.pop() {
        // Symbolic links can lead in circles.
        if !seen.insert(
            folder
                .canonicalize()
                .with_context(|| format!("cannot read {folder:?}"))?,
        ) {
            continue;
        }
        // A case that has lost its model must fail, not vanish.
        if case::model(&folder).symlink_metadata().is_ok()
            || folder.join("test_data_set_0").is_dir()
        {
            cases.push(folder);
        } else {
            pending.extend(
                case::entries(&folder)?
                    .into_iter()
                    .filter(|entry| entry.is_dir()),
            );
        }
    }
    ensure!(
        !cases.is_empty(),
        "there is no case under {root:?}; a case is a folder with model.onnx"
    );
    cases.sort();
    Ok(cases)
}

/// Succeeds with nothing if the case passes, or with the reason why it is unsupported.
fn check(builder: ModelBuilder, case: &Path) -> Result<Option<tindra::Error>> {
    let model = match builder.load(case::model(case)) {
        Err(refusal) if refusal.is_unsupported() => return Ok(Some(refusal)),
        loaded => loaded?,
    };
    let settings = case.join("data.json");
    let tolerances = match settings.exists() {
        true => Tolerances::parse(&crate::files::read_text(&settings)?).context("data.json")?,
        false => Tolerances::default(),
    };
    for data_set in case::data_sets(case)? {
        let name = || {
            data_set
                .file_name()
                .unwrap_or_default()
                .display()
                .to_string()
        };
        check_data_set(&model, &data_set, tolerances).with_context(name)?;
    }
    Ok(None)
}

fn check_data_set(model: &Model, data_set: &Path, tolerances: Tolerances) -> Result<()> {
    let expected =
        Stored::read(data_set, "output_")?.assign(model.outputs(), std::iter::empty())?;
    let expected: HashMap<_, _> = expected.into_iter().collect();
    let outputs = model.run(Stored::read(data_set, "input_")?.into_inputs(model)?)?;
    outputs.iter().try_for_each(|(name, actual)| {
        let expected = expected
            .get(name)
            .with_context(|| format!("no file holds the expected output {name:?}"))?;
        tolerances
            .compare(actual, expected)
            .with_context(|| format!("output {name:?}"))
    })
}
