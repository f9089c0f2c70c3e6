//! One run, with a priority or a timeout, to be waited for or awaited.

use std::pin::Pin;
use std::time::Duration;

use tindra_runtime::{Context, RunOptions};

use crate::{Model, Outputs, Result};

/// A run that has not started. [Run](Self::run) it, or await it under any async runtime. Either
/// waits its turn if the host is busy. Dropping the future cancels the run.
///
/// ```
/// use std::time::Duration;
/// use tindra::{Model, Tensor};
///
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/digits"))?;
/// let model = Model::load("digits.onnx")?;
/// let image = Tensor::from_slice(&[1, 1, 8, 8], &[0.0f32; 64])?;
/// let request = model.request([("image", image)]).priority(1);
/// let request = request.timeout(Duration::from_secs(60));
/// # let blocking = request.clone().run()?;
/// # pollster::block_on(async {
/// let outputs = request.await?;
/// # assert_eq!(outputs[0], blocking[0]);
/// assert_eq!(outputs["probabilities"].shape(), [1, 10]);
/// # Ok::<(), tindra::Error>(())
/// # })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is run or awaited"]
pub struct Request {
    model: Model,
    context: Context,
    options: RunOptions,
}

impl Request {
    pub(crate) fn new(model: Model, context: Context) -> Self {
        Self {
            model,
            context,
            options: RunOptions::new().with_wait_for_room(true),
        }
    }

    /// A higher number is more urgent. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        Self {
            options: self.options.with_priority(priority),
            ..self
        }
    }

    /// Gives up this long after the start, whether waiting or running.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            options: self.options.with_timeout(timeout),
            ..self
        }
    }

    /// Blocks until the outputs are there.
    ///
    /// # Errors
    ///
    /// As for [`Model::run`], and if the timeout passes.
    pub fn run(mut self) -> Result<Outputs> {
        self.model.run_with(&mut self.context, &self.options)?;
        Ok(Outputs::new(self.context))
    }
}

impl IntoFuture for Request {
    type Output = Result<Outputs>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<Outputs>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let completion = self.model.submit(self.context, &self.options)?.await;
            Ok(Outputs::new(completion.into_result()?))
        })
    }
}
