//! The protocol may only grow.

use crate::proto::{failure::Code, reply};
use crate::session::Session;
use crate::{LOOPBACK, interpreter, serving};

/// Each statement of a `.proto` file that has one on a line, after the blocks that it is in.
fn declarations(proto: &str) -> Vec<String> {
    let (mut blocks, mut found) = (Vec::new(), Vec::new());
    for line in proto
        .lines()
        .filter_map(|line| line.split("//").next())
        .map(str::trim)
    {
        match line.strip_suffix(" {") {
            Some(block) => blocks.push(block),
            None if line == "}" => _ = blocks.pop(),
            None if line.is_empty() => {}
            None => found.push(
                [&blocks[..], &[line.trim_end_matches(" {}")]]
                    .concat()
                    .join(" / "),
            ),
        }
    }
    found
}

/// `released.txt` gains lines with a release, and never loses or changes one.
#[test]
fn all_that_was_released_is_still_declared() {
    let declared = declarations(include_str!("../../proto/tindra/worker/v1/worker.proto"));
    let is_kept = |line: &str| {
        declared
            .iter()
            .any(|own| own == line || own.starts_with(&format!("{line} / ")))
    };
    let gone: Vec<_> = include_str!("released.txt")
        .lines()
        .filter(|line| !is_kept(line))
        .collect();
    assert!(gone.is_empty(), "{gone:#?}");
}

#[tokio::test]
async fn a_newer_kind_of_request_is_refused_alone() {
    let worker = serving(interpreter()).listen(LOOPBACK).unwrap();
    let mut session = Session::open(&worker).await;
    session.send_unknown(7);
    assert!(matches!(
        session.next().await,
        Ok((7, reply::Kind::Failure(failure))) if failure.code() == Code::Unsupported
    ));
    session.still_works().await;
}
