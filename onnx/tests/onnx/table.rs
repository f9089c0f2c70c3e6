//! Keeps the table in `docs/operators.md` equal to the code's. `TINDRA_UPDATE_DOCS=1` rewrites it.

use std::collections::BTreeMap;
use std::fmt::Write;

use tindra_onnx::{Operator, operators};

const MARK: &str =
    "<!-- The rest is generated: TINDRA_UPDATE_DOCS=1 cargo test -p tindra-onnx table -->\n";

fn tables() -> String {
    let mut domains: BTreeMap<&str, Vec<&Operator>> = BTreeMap::new();
    operators().for_each(|operator| domains.entry(operator.domain()).or_default().push(operator));
    let mut text = String::new();
    for (domain, rows) in domains {
        writeln!(
            text,
            "\n## `{domain}`\n\n| Operator | Opsets | Attributes | Limits |\n|---|---|---|---|"
        )
        .unwrap();
        for row in rows {
            let (oldest, newest) = row.opsets().into_inner();
            let opsets = if oldest == newest {
                newest.to_string()
            } else {
                format!("{oldest} to {newest}")
            };
            let attributes = row.attributes().collect::<Vec<_>>().join(", ");
            writeln!(
                text,
                "| {} | {opsets} | {attributes} | {} |",
                row.name(),
                row.caveat().unwrap_or_default()
            )
            .unwrap();
        }
    }
    text
}

#[test]
fn the_documented_table_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operators.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (prose, documented) = page.split_once(MARK).unwrap();
    if std::env::var_os("TINDRA_UPDATE_DOCS").is_some() {
        std::fs::write(path, format!("{prose}{MARK}{}", tables())).unwrap();
    } else {
        assert!(
            documented == tables(),
            "docs/operators.md is out of date; see the comment in it"
        );
    }
}
