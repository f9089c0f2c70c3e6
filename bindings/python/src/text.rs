//! Embedding, reranking and generating text.

use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use tindra::Tensor;
use tindra_text::{GenerateOptions, Message, Pooling, Role, TextOptions};

use crate::arrays::to_array;
use crate::error::{Fail, InvalidArgument, raise, raise_text};
use crate::process::{ProcessLocal, host, lock};
use crate::request::run_options;
use crate::waiting::wait;

/// Gives the folder and the model's file.
#[pyfunction]
pub fn download(py: Python<'_>, name: &str) -> PyResult<(PathBuf, PathBuf)> {
    let download = py
        .detach(|| tindra_text::hub::download(name))
        .map_err(raise_text)?;
    Ok((download.folder, download.model))
}

#[pyclass(frozen)]
pub struct TextModel(ProcessLocal<tindra_text::TextModel>);

#[pymethods]
impl TextModel {
    #[new]
    fn new(
        py: Python<'_>,
        folder: PathBuf,
        file: Option<PathBuf>,
        pooling: Option<&str>,
        threads: usize,
    ) -> PyResult<Self> {
        let mut builder = tindra_text::TextModel::builder();
        if let Some(name) = pooling {
            let pooling = name
                .parse::<Pooling>()
                .map_err(|error| InvalidArgument::new_err(error.to_string()))?;
            builder = builder.pooling(pooling);
        }
        let loader = tindra::Model::builder().host(&host(py, threads)?);
        let model = py.detach(|| {
            let file = file.map_or_else(|| tindra_text::model_file(&folder), Ok)?;
            builder.model(loader.load(file)?).load(&folder)
        });
        Ok(Self(ProcessLocal::new(model.map_err(raise_text)?)))
    }

    fn embed<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<String>,
        prompt_name: Option<&str>,
        priority: i32,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let embedder = self.0.get()?.clone().into_embedder().map_err(raise_text)?;
        let run = run_options(priority, timeout)?;
        let mut options = TextOptions::new();
        if let Some(name) = prompt_name {
            options = options.with_prompt_name(name);
        }
        let embed = async {
            embedder
                .run_async(&embedder.tokenize(&texts, &options)?, &run)
                .await
        };
        let rows = wait(py, embed)?.map_err(raise_text)?;
        let shape = [rows.len(), rows.first().map_or(0, Vec::len)];
        to_array(py, Tensor::from_vec(&shape, rows.concat()).map_err(raise)?)
    }

    fn score<'py>(
        &self,
        py: Python<'py>,
        query: &str,
        texts: Vec<String>,
        priority: i32,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let reranker = self.0.get()?.clone().into_reranker().map_err(raise_text)?;
        let run = run_options(priority, timeout)?;
        let score = async {
            let pairs = reranker.tokenize(query, &texts, &TextOptions::new())?;
            reranker.run_async(&pairs, &run).await
        };
        to_array(py, Tensor::vector(wait(py, score)?.map_err(raise_text)?))
    }
}

#[derive(FromPyObject)]
enum Prompt {
    Raw(String),
    /// Roles and contents.
    Chat(Vec<(String, String)>),
}

/// What is `None` is left to the model's folder.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Sampling {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    seed: Option<u64>,
    json_schema: Option<String>,
    stop: Vec<String>,
}

impl Sampling {
    fn options(&self) -> GenerateOptions {
        let mut options = GenerateOptions::new();
        if let Some(max_tokens) = self.max_tokens {
            options = options.with_max_tokens(max_tokens);
        }
        if let Some(temperature) = self.temperature {
            options = options.with_temperature(temperature);
        }
        if let Some(top_k) = self.top_k {
            options = options.with_top_k(top_k);
        }
        if let Some(top_p) = self.top_p {
            options = options.with_top_p(top_p);
        }
        if let Some(min_p) = self.min_p {
            options = options.with_min_p(min_p);
        }
        if let Some(repetition_penalty) = self.repetition_penalty {
            options = options.with_repetition_penalty(repetition_penalty);
        }
        if let Some(seed) = self.seed {
            options = options.with_seed(seed);
        }
        if let Some(schema) = &self.json_schema {
            options = options.with_json_schema(schema);
        }
        for text in &self.stop {
            options = options.with_stop(text);
        }
        options
    }
}

fn message((role, content): &(String, String)) -> Result<Message, tindra_text::Error> {
    let role = match role.as_str() {
        "system" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        other => {
            let problem = format!("the role {other:?} is not system, user or assistant");
            return Err(tindra_text::Error::Input(problem));
        }
    };
    Ok(Message::new(role, content))
}

#[pyclass(frozen)]
pub struct Generator(ProcessLocal<tindra_text::Generator>);

#[pymethods]
impl Generator {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, threads: usize) -> PyResult<Self> {
        let loader = tindra::Model::builder().host(&host(py, threads)?);
        let generator = py.detach(|| tindra_text::Generator::builder().loader(loader).load(path));
        Ok(Self(ProcessLocal::new(generator.map_err(raise_text)?)))
    }

    fn generate(
        &self,
        py: Python<'_>,
        prompt: Prompt,
        sampling: Sampling,
        priority: i32,
        timeout: Option<f64>,
    ) -> PyResult<Generation> {
        let generator = self.0.get()?;
        let run = run_options(priority, timeout)?;
        let generation = py.detach(|| {
            let tokens = match &prompt {
                Prompt::Raw(text) => generator.tokenize(text)?,
                Prompt::Chat(turns) => {
                    let messages: Result<Vec<_>, _> = turns.iter().map(message).collect();
                    generator.tokenize_chat(&messages?)?
                }
            };
            generator.generate(tokens, &sampling.options(), &run)
        });
        let generation = generation.map_err(raise_text)?;
        Ok(Generation(ProcessLocal::new(Mutex::new(Some(generation)))))
    }
}

#[pyclass(frozen)]
pub struct Generation(ProcessLocal<Mutex<Option<tindra_text::Generation>>>);

#[pymethods]
impl Generation {
    /// The next piece of text, or `None` at the end. An error cancels the generation.
    fn next(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let slot = self.0.get()?;
        let mut generation = lock(slot)
            .take()
            .ok_or_else(|| Fail::new_err("the generation has ended"))?;
        let piece = wait(py, generation.next_async())?
            .transpose()
            .map_err(raise_text)?;
        *lock(slot) = Some(generation);
        Ok(piece.map(|piece| piece.text))
    }
}
