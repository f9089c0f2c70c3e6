use std::io::Cursor;

use tindra::{DType, Tensor};

use super::{npy, npz};

fn file(version: u8, descr: &str, fortran_order: &str, shape: &str, payload: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': {descr}, 'fortran_order': {fortran_order}, 'shape': {shape}, }}   \n");
    let length = (header.len() as u32).to_le_bytes();
    [
        npy::MAGIC,
        &[version, 0],
        &length[..if version == 1 { 2 } else { 4 }],
        header.as_bytes(),
        payload,
    ]
    .concat()
}

fn refusal(bytes: &[u8]) -> String {
    format!("{:#}", npy::read(bytes).unwrap_err())
}

#[test]
fn fortran_order() {
    let matrix = npy::read(&file(1, "'|u1'", "True", "(2, 3)", &[1, 2, 3, 4, 5, 6])[..]).unwrap();
    assert_eq!(
        matrix,
        Tensor::from_vec(&[2, 3], vec![1u8, 3, 5, 2, 4, 6]).unwrap()
    );
    let cube =
        npy::read(&file(1, "'|u1'", "True", "(2, 3, 2)", &Vec::from_iter(0..12))[..]).unwrap();
    assert_eq!(cube.bytes(), [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11]);
}

#[test]
fn byte_order_and_versions() {
    for version in 1..=3 {
        let one =
            npy::read(&file(version, "'>f4'", "False", "(1L,)", &[0x3f, 0x80, 0, 0])[..]).unwrap();
        assert_eq!(one, Tensor::vector(vec![1.0f32]));
    }
}

#[test]
fn scalars_and_empty_arrays() {
    for (spelled, shape, payload) in [
        ("()", &[][..], &[7u8][..]),
        ("(1,)", &[1], &[7]),
        ("(0, 3)", &[0, 3], &[]),
    ] {
        let tensor = npy::read(&file(1, "'|i1'", "False", spelled, payload)[..]).unwrap();
        assert_eq!(
            tensor,
            Tensor::from_bytes(DType::I8, shape, payload).unwrap()
        );
    }
}

#[test]
fn objects_and_short_payloads() {
    assert!(refusal(&file(1, "'|O'", "False", "(2,)", b"\x80\x04")).contains("Python objects"));
    assert!(refusal(&file(1, "[('a', '<f4')]", "False", "(1,)", &[0; 4])).contains("astype"));
    assert!(
        refusal(&file(1, "'<f4'", "False", "(1000000000,)", &[0; 8]))
            .contains("needs 4000000000 bytes, but has 8")
    );
    assert!(
        refusal(&file(1, "'<f4'", "False", "(4294967296, 4294967296)", &[]))
            .contains("beyond the limit")
    );
    assert!(refusal(&file(1, "'<f4'", "False", "(-1,)", &[])).contains("malformed"));
    assert!(refusal(&file(1, "'<f4'", "False", &"(".repeat(10_000), &[])).contains("malformed"));
    assert!(
        refusal(&[npy::MAGIC, &[2, 0, 255, 255, 255, 255]].concat()).contains("beyond the limit")
    );
}

fn with_header(header: &str, payload: &[u8]) -> Vec<u8> {
    let length = (header.len() as u16).to_le_bytes();
    [npy::MAGIC, &[1, 0], &length, header.as_bytes(), payload].concat()
}

#[test]
fn headers_as_other_programs_write_them() {
    for header in [
        "{'shape':(2,),'fortran_order':False,'descr':'u1'}",
        r#"{"descr": "|u1", "fortran_order": false, "shape": [2]}"#,
        "{ 'descr' : '=u1' ,\n\t'fortran_order' : True , 'shape' : ( 2L ) , }\n",
        "{'descr': '<u1', 'fortran_order': False, 'shape': (2,), 'note': {'(': [-1.5, None]}}",
    ] {
        let tensor = npy::read(&with_header(header, &[3, 4])[..]).unwrap();
        assert_eq!(tensor, Tensor::vector(vec![3u8, 4]), "{header}");
    }
}

#[test]
fn malformed_headers_are_refused() {
    for shape in [
        "(1 1)", "(1,,)", "(,)", "(1]", "(1.0,)", "('1',)", "1", "(1,)}", "(é,)",
    ] {
        let message = refusal(&file(1, "'|u1'", "False", shape, &[0]));
        assert!(message.contains("malformed"), "{shape}: {message}");
    }
    for header in [
        "",
        "{",
        "{'descr",
        "{}",
        "()",
        "{'shape': (), 'descr': 'u1'}",
    ] {
        assert!(refusal(&with_header(header, &[0])).contains("malformed"));
    }
}

#[test]
fn nesting_costs_neither_time_nor_stack() {
    for (open, close) in [("(", ")"), ("[", "]"), ("{1:", "}")] {
        for depth in [30, 15_000] {
            let shape = format!("{}1{}", open.repeat(depth), close.repeat(depth));
            assert!(refusal(&file(2, "'|u1'", "False", &shape, &[0])).contains("malformed"));
        }
    }
}

#[test]
fn an_array_may_have_64_axes() {
    let of_rank = |rank| {
        file(
            1,
            "'|u1'",
            "False",
            &format!("({})", "1,".repeat(rank)),
            &[0],
        )
    };
    assert_eq!(npy::read(&of_rank(64)[..]).unwrap().shape(), [1; 64]);
    assert!(refusal(&of_rank(65)).contains("65 axes"));
}

fn archive() -> (Vec<(String, Tensor)>, Vec<u8>) {
    let arrays = vec![
        (
            "a/b:0".to_owned(),
            Tensor::from_vec(&[2, 1, 2], vec![1.5f32, -2.0, 3.0, 4.0]).unwrap(),
        ),
        ("flag".to_owned(), Tensor::scalar(true)),
        ("none".to_owned(), Tensor::vector(Vec::<i64>::new())),
    ];
    let mut bytes = Cursor::new(Vec::new());
    npz::write(
        &arrays
            .iter()
            .map(|(name, tensor)| (name.clone(), tensor))
            .collect::<Vec<_>>(),
        &mut bytes,
    )
    .unwrap();
    (arrays, bytes.into_inner())
}

#[test]
fn what_is_written_reads_back() {
    let (arrays, bytes) = archive();
    assert_eq!(npz::read(Cursor::new(bytes)).unwrap(), arrays);

    let mut widened = Vec::new();
    npy::write(
        &Tensor::from_bytes(DType::I4, &[2], &[0x7f]).unwrap(),
        &mut widened,
    )
    .unwrap();
    assert_eq!(
        npy::read(&widened[..]).unwrap(),
        Tensor::vector(vec![-1i8, 7])
    );
}

/// `TINDRA_MUTATIONS` sets a longer run.
#[test]
fn mutated_files_are_read_or_refused() {
    let rounds = std::env::var("TINDRA_MUTATIONS").map_or(3000, |rounds| rounds.parse().unwrap());
    let (arrays, zipped) = archive();
    let single = file(2, "'>i2'", "True", "(2, 3)", &[1; 12]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut mutate = |original: &[u8]| {
        let mut bytes = original.to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            match random.u8(..5) {
                0 => bytes.truncate(at + 1),
                1 => drop(bytes.splice(at..at, *b"99999999")),
                2 => bytes[at] = *random.choice(b"0(),'{}-\xff").unwrap(),
                _ => bytes[at] = random.u8(..),
            }
        }
        bytes
    };
    let mut accepted = 0;
    for _ in 0..rounds {
        let bytes = mutate(&single);
        if let Ok(tensor) = npy::read(&bytes[..]) {
            assert!(tensor.bytes().len() < bytes.len());
            accepted += 1;
        }
        // An archive has checksums, so whatever it gives must be intact.
        for (_, tensor) in npz::read(Cursor::new(mutate(&zipped))).unwrap_or_default() {
            assert!(arrays.iter().any(|(_, original)| *original == tensor));
        }
    }
    assert!(0 < accepted && accepted < rounds / 2);
}
