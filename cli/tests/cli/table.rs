//! Scoring CSV files.

use tindra::ir::op::{MapOp, TextOp};
use tindra::ir::{Builder, Dim, Op, TensorType};
use tindra::onnx::{ExportOptions, export};
use tindra::{DType, Tensor};

use crate::Folder;

fn save(folder: &Folder, name: &str, builder: Builder) {
    let exported = export(&builder.finish().unwrap(), &ExportOptions::new());
    folder.write(name, exported.unwrap().to_bytes().unwrap());
}

/// `matrix.onnx` gives its two columns back as maps. `named.onnx` gives back a number and a text.
fn folder() -> Folder {
    let folder = Folder::new();
    let rows = |dtype, columns: usize| TensorType::new(dtype, [Dim::symbol("n"), columns.into()]);
    let mut builder = Builder::new();
    let x = builder.input("X", rows(DType::F32, 2)).unwrap();
    let zip = MapOp::Zip(Tensor::from_strings(&[2], ["a", "b"]).unwrap());
    let maps = builder.add(Op::Map(zip), &[x]).unwrap();
    builder.output("p", maps).unwrap();
    save(&folder, "matrix.onnx", builder);

    let mut builder = Builder::new();
    let size = builder.input("floor_area", rows(DType::F32, 1)).unwrap();
    let town = builder.input("town", rows(DType::String, 1)).unwrap();
    let label = builder.add(Op::Text(TextOp::Uppercase), &[town]).unwrap();
    builder.output("size", size).unwrap();
    builder.output("label", label).unwrap();
    save(&folder, "named.onnx", builder);
    folder
}

#[test]
fn a_matrix_is_read_however_it_was_saved() {
    let folder = folder();
    let utf16 = "\u{feff}u\tv\r\n1234.5\t-2\r\n\t0.25\r\n".encode_utf16();
    for text in [
        Vec::from("1234.5,-2\n,0.25"),
        Vec::from("\u{feff}u,v\r\n\r\n1234.5, -2\r\nNA,.25\r\n"),
        Vec::from("Report 2024;\n;\nu;v\n1.234,5;−2\n;0,25\n"),
        Vec::from("sep=|\ru|v\r1'234.5|-2e0\rnan|0.25\r"),
        Vec::from(",u,v\n0,\"1,234.5\",-2\n1,,0.25\n"),
        Vec::from("u,v,,\n1234.5,-2,,\n,0.25,,\n"),
        utf16.flat_map(u16::to_le_bytes).collect(),
    ] {
        folder.write("rows.CSV", &text);
        let scores = folder.succeeds("run matrix.onnx --input rows.CSV");
        assert_eq!(
            scores,
            "p_a,p_b\n1234.5,-2.0\nNaN,0.25\n",
            "{}",
            text.escape_ascii()
        );
    }
}

#[test]
fn columns_go_to_inputs_by_name_and_labels_stay_text() {
    let folder = folder();
    let row = "\"zü, rich\";7;1,5\n=1+1;8;2\n";
    folder.write(
        "rows.csv",
        format!("Homes\n Town ;id;Floor area\n{}", row.repeat(3000)),
    );
    folder.succeeds("run named.onnx --input rows.csv --out scores.csv");
    let scores = std::fs::read_to_string(folder.path("scores.csv")).unwrap();
    assert!(
        scores
            == format!(
                "size,label\n{}",
                "1.5,\"ZÜ, RICH\"\n2.0,'=1+1\n".repeat(3000)
            )
    );
}

#[test]
fn what_is_wrong_or_ambiguous_is_named_and_leaves_no_file() {
    let folder = folder();
    for (model, text, cause) in [
        (
            "matrix",
            &b"u,v\n1,2\n\n3,x\n"[..],
            "row 4, column 2 (\"v\"): \"x\" is not a number",
        ),
        (
            "matrix",
            b"u,v\r\n1,2\r\n3\r\n",
            "row 3 has 1 columns, not 2",
        ),
        ("matrix", b"1,x\n2,3\n", "row 1, column 2"),
        (
            "matrix",
            b"u,v,w\n1,2,3\n",
            "3 columns, but input \"X\" takes 2",
        ),
        ("matrix", b"u;v\n1.234;2\n", "--decimal"),
        ("matrix", b"u;v\n1.5;2,5\n", "another decimal mark"),
        ("matrix", b"0,1\n5,6\n", "--header"),
        ("matrix", b"u,v\n#REF!,#REF!\n1,2\n", "row 2, column 1"),
        ("matrix", b"u,v\n\"1,5\",1.234\n", "--decimal"),
        ("matrix", b"1,1e39\n", "too large"),
        ("matrix", b"u,v\n", "no rows"),
        (
            "named",
            b"area,town\n1,a\n",
            "no column is named \"floor_area\"",
        ),
        (
            "named",
            b"floor_area,town,Town \n1,\"a,b\n2,c,d\n",
            "row 2 opens a quote",
        ),
        ("named", b"floor_area,town\n1,Z\xfcrich\n", "not UTF-8"),
    ] {
        folder.write("rows.csv", text);
        folder.fails(
            &format!("run {model}.onnx --input rows.csv --out scores.csv"),
            1,
            cause,
        );
        assert!(!folder.path("scores.csv").exists());
    }
    folder.write("rows.csv", "u,v\nTrue,False\nFALSE,TRUE\n1,1\n");
    let scores = folder.succeeds("run matrix.onnx --input rows.csv --dim n=2");
    assert_eq!(scores, "p_a,p_b\n1.0,0.0\n0.0,1.0\n1.0,1.0\n");
    folder.write("rows.csv", "0;1\n1.234;2\n");
    let scores = folder.succeeds("run matrix.onnx --input rows.csv --header yes --decimal comma");
    assert_eq!(scores, "p_a,p_b\n1234.0,2.0\n");
}

#[test]
fn strings_go_through_numpy_files() {
    let folder = folder();
    let npy = |descr: &str, data: &[u8]| {
        let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': (2, 1)}}");
        [
            b"\x93NUMPY\x01\0",
            &[header.len() as u8, 0][..],
            header.as_bytes(),
            data,
        ]
        .concat()
    };
    folder.write("size.npy", npy("<f4", &[0; 8]));
    folder.write("town.npy", npy(">U2", b"\0\0\0\xe9\0\0\0\0\0\0\0a\0\0\0b"));
    let printed = folder
        .succeeds("run named.onnx --input floor_area=size.npy --input town=town.npy --out y.npz");
    assert!(
        printed.contains("label: string[2, 1] = [\"É\", \"AB\"]"),
        "{printed}"
    );
    let saved = std::fs::read(folder.path("y.npz")).unwrap();
    assert!(
        saved
            .windows(12)
            .any(|bytes| bytes == b"\xc9\0\0\0\0\0\0\0A\0\0\0")
    );
}
