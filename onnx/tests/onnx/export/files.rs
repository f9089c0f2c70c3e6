//! Where the weights go: beside the protobuf, into it, or into a file of their own.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, io};

use tindra_ir::{Builder, ByteSource, Constant, DType, Graph, Tensor};
use tindra_onnx::{
    Error, Export, ExportOptions, ImportOptions, ModelFile, ModelLimits, export, load,
};

use super::{finish, run};

/// Bytes that follow from their offsets, up to a length.
struct Pattern {
    length: u64,
    longest_read: AtomicUsize,
}

impl ByteSource for Pattern {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.longest_read.fetch_max(into.len(), Relaxed);
        into.iter_mut()
            .zip(offset..)
            .for_each(|(byte, at)| *byte = (at % 251) as u8);
        if offset + into.len() as u64 <= self.length {
            Ok(())
        } else {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }
}

/// A graph that gives a weight in memory, and one of `length` bytes of which `readable` can be
/// read.
fn two_weights(length: usize, readable: u64) -> (Graph, Arc<Pattern>) {
    let source = Arc::new(Pattern {
        length: readable,
        longest_read: AtomicUsize::new(0),
    });
    let mut builder = Builder::new();
    let first = builder.constant(Tensor::vector(vec![1.5f32; 301])).unwrap();
    let second = builder
        .constant(Constant::deferred(DType::U8, &[length], source.clone(), 0).unwrap())
        .unwrap();
    (finish(builder, &[first, second]), source)
}

fn with_largest_file(graph: &Graph, bytes: u64) -> Export {
    export(graph, &ExportOptions::new().with_largest_file(bytes)).unwrap()
}

fn listing(directory: &Path) -> Vec<String> {
    let names = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}

fn import(protobuf: Vec<u8>, weights: &[Constant]) -> Result<Graph, Error> {
    ModelFile::from_bytes(protobuf, &ModelLimits::default())?
        .with_weights(weights.to_vec())
        .import(&ImportOptions::new())
}

#[test]
fn weights_travel_as_handles() {
    let (graph, source) = two_weights(3 << 30, 0);
    let export = with_largest_file(&graph, u64::MAX);
    assert!(export.protobuf().len() < 400);
    let back = import(export.protobuf(), export.weights()).unwrap();
    let handles = |graph: &Graph| {
        graph
            .outputs()
            .iter()
            .map(|&y| graph.constant(y).unwrap().identity())
            .collect::<Vec<_>>()
    };
    assert_eq!(handles(&back), handles(&graph));
    assert!(matches!(export.to_bytes(), Err(Error::TooLarge(_))));
    assert_eq!(source.longest_read.load(Relaxed), 0);
}

#[test]
fn weights_that_do_not_suit_the_model_are_refused() {
    let export = with_largest_file(&two_weights(2000, 2000).0, 0);
    let [first, second] = [0, 1].map(|index| export.weights()[index].clone());
    let refusal = |protobuf: Vec<u8>, weights: &[Constant]| {
        import(protobuf, weights).unwrap_err().to_string()
    };
    assert!(
        refusal(export.protobuf(), std::slice::from_ref(&first))
            .contains("no index among the 1 weights")
    );
    assert!(
        refusal(export.protobuf(), &[second, first])
            .contains("it is f32[301], but weight 0 is u8[2000]")
    );

    let directory = tempfile::tempdir().unwrap();
    export.save(directory.path().join("m")).unwrap();
    let names_a_file = fs::read(directory.path().join("m")).unwrap();
    assert!(refusal(names_a_file, export.weights()).contains("\"m.data\", which is no index"));
}

#[test]
fn a_model_is_saved_in_pieces_with_its_weights_in_it_or_beside_it() {
    let (graph, source) = two_weights(1_500_000, u64::MAX);
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    let length = |name: &str| fs::metadata(directory.path().join(name)).unwrap().len();

    let whole = with_largest_file(&graph, u64::MAX);
    assert_eq!(whole.save(&path).unwrap(), length("m.onnx"));
    assert_eq!(listing(directory.path()), ["m.onnx"]);
    assert!(whole.to_bytes().unwrap() == fs::read(&path).unwrap());
    let inside = load(&path).unwrap();

    assert_eq!(
        with_largest_file(&graph, 1 << 20).save(&path).unwrap(),
        length("m.onnx") + length("m.onnx.data")
    );
    assert!(length("m.onnx") < 400 && source.longest_read.load(Relaxed) <= 1 << 20);
    let data_files = ModelFile::open(&path, &ModelLimits::default())
        .unwrap()
        .data_files();
    assert_eq!(
        data_files,
        [directory.path().canonicalize().unwrap().join("m.onnx.data")]
    );
    for back in [inside, load(&path).unwrap()] {
        assert_eq!(run(&back, &[]).unwrap(), run(&graph, &[]).unwrap());
    }
}

#[test]
fn saving_harms_no_file_that_is_there() {
    let directory = tempfile::tempdir().unwrap();
    let [path, copy] = ["m.onnx", "copy.onnx"].map(|name| directory.path().join(name));
    let (old, new) = (two_weights(2000, 2000).0, two_weights(3000, 3000).0);
    with_largest_file(&old, 0).save(&path).unwrap();
    fs::copy(&path, &copy).unwrap();
    for largest_file in [0, u64::MAX] {
        with_largest_file(&two_weights(3000, 2999).0, largest_file)
            .save(&path)
            .unwrap_err();
        assert_eq!(
            listing(directory.path()),
            ["copy.onnx", "m.onnx", "m.onnx.data"]
        );
        assert_eq!(fs::read(&path).unwrap(), fs::read(&copy).unwrap());
    }
    for unwritable in [directory.path(), &directory.path().join("missing/m.onnx")] {
        assert!(matches!(
            with_largest_file(&new, 0).save(unwritable),
            Err(Error::Write { .. })
        ));
    }
    with_largest_file(&new, 0).save(&path).unwrap();
    for (path, graph) in [(path, new), (copy, old)] {
        assert_eq!(
            run(&load(path).unwrap(), &[]).unwrap(),
            run(&graph, &[]).unwrap()
        );
    }
}

#[test]
fn metadata_is_kept() {
    let reread = |graph: &Graph, options: ExportOptions| {
        ModelFile::from_bytes(
            export(graph, &options).unwrap().to_bytes().unwrap(),
            &ModelLimits::default(),
        )
        .unwrap()
    };
    let source = ModelFile::open(
        crate::cases::own_folders()[0].join("model.onnx"),
        &ModelLimits::default(),
    )
    .unwrap();
    let graph = source.import(&ImportOptions::new()).unwrap();
    let options = ExportOptions::new()
        .with_metadata(source.metadata())
        .with_property("a", "1")
        .with_property("b", "2");
    let first = reread(&graph, options);
    let second = reread(
        &graph,
        ExportOptions::new()
            .with_property("a", "3")
            .with_metadata(first.metadata()),
    );
    let metadata = second.metadata();
    assert_eq!(
        (metadata.name(), metadata.producer()),
        (source.metadata().name(), "tindra")
    );
    assert_eq!(
        [metadata.property("a"), metadata.property("b")],
        [Some("3"), Some("2")]
    );
}
