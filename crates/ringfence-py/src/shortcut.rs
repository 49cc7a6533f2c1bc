//! Takes PyTorch's commonest calls from its own arguments straight to the communicator, since
//! each Python frame costs as much as a small collective.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyType};
use pyo3::{IntoPyObjectExt, intern};

use crate::call::{Call, kind_named};
use crate::dlpack::Memory;
use crate::handle::Handle;

#[pyclass(frozen, module = "ringfence._native")]
pub(crate) struct Shortcut {
    handle: Py<Handle>,
    tensor_type: Py<PyType>,
    profiler: Py<PyAny>,
    operators: Py<PyDict>,
    /// This way knows only the group's timeout.
    unset_timeout: Py<PyAny>,
}

#[pymethods]
impl Shortcut {
    #[new]
    fn new(
        handle: Py<Handle>,
        tensor_type: Py<PyType>,
        profiler: Py<PyAny>,
        operators: Py<PyDict>,
        unset_timeout: Py<PyAny>,
    ) -> Self {
        Self { handle, tensor_type, profiler, operators, unset_timeout }
    }

    /// `True` once a blocking call on the CPU is over, and a [`GpuCall`] for one on a GPU.
    fn run(
        &self,
        kind: &str,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        opts: &Bound<'_, PyAny>,
    ) -> PyResult<Py<PyAny>> {
        let py = opts.py();
        match self.read(kind, input, output, opts) {
            None => Ok(py.None()),
            Some((call, None)) => {
                self.handle.get().run(py, call).and_then(|_| true.into_py_any(py))
            }
            Some((call, Some(gpu))) => GpuCall { call: Some(call), ..gpu }.into_py_any(py),
        }
    }
}

/// A call on contiguous tensors of one GPU, which waits for its stream to be chosen.
#[pyclass(module = "ringfence._native")]
pub(crate) struct GpuCall {
    handle: Py<Handle>,
    call: Option<Call>,
    #[pyo3(get)]
    input: Py<PyAny>,
    #[pyo3(get)]
    output: Py<PyAny>,
    #[pyo3(get)]
    device: i64,
    #[pyo3(get)]
    is_blocking: bool,
}

#[pymethods]
impl GpuCall {
    fn enqueue(&mut self, py: Python<'_>, stream: usize) -> PyResult<Option<ringfence::raw::Mark>> {
        self.handle.get().enqueue_calls(py, self.call.take().into_iter().collect(), stream)
    }
}

impl Shortcut {
    /// `None` for anything unusual or wrong, which the general path then serves or reports.
    fn read(
        &self,
        kind: &str,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        opts: &Bound<'_, PyAny>,
    ) -> Option<(Call, Option<GpuCall>)> {
        let (py, kind) = (opts.py(), kind_named(kind)?);
        let (input, output) = (self.plain(input)?, self.plain(output)?);
        let flag = |holder: &Bound<'_, PyAny>, name| holder.getattr(name).ok()?.is_truthy().ok();
        if flag(self.profiler.bind(py), intern!(py, "_is_profiler_enabled"))? {
            return None;
        }
        let is_blocking = !flag(opts, intern!(py, "asyncOp"))?;
        let gpu = if flag(&input, intern!(py, "is_cpu"))? {
            if !is_blocking
                || opts.getattr(intern!(py, "timeout")).ok()?.ne(&self.unset_timeout).ok()?
            {
                return None;
            }
            None
        } else {
            let device_of = |tensor: &Bound<'_, PyAny>| {
                tensor.call_method0(intern!(py, "get_device")).ok()?.extract::<i64>().ok()
            };
            let device = device_of(&input)
                .filter(|&device| input.is(&output) || Some(device) == device_of(&output))?;
            let (input, output) = (input.clone().unbind(), output.clone().unbind());
            let handle = self.handle.clone_ref(py);
            Some(GpuCall { handle, call: None, input, output, device, is_blocking })
        };
        let none = py.None().into_bound(py);
        let op = match kind.reduces() {
            true => {
                let number = opts.getattr(intern!(py, "reduceOp")).ok()?.hash().ok()?;
                &self.operators.bind(py).get_item(number).ok()??
            }
            false => &none,
        };
        let root = match kind.is_rooted() {
            true => &opts.getattr(intern!(py, "rootRank")).ok()?,
            false => &none,
        };
        let rank = self.handle.get().rank();
        let memory = if gpu.is_some() { Memory::Cuda } else { Memory::Host };
        Some((Call::of(kind, [&input, &output, op, root, &none], rank, memory).ok()?, gpu))
    }

    /// A tensor of no subclass, bare or alone in a list.
    fn plain<'py>(&self, object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        let tensor = match object.cast_exact::<PyList>() {
            Ok(list) => list.get_item(0).ok().filter(|_| list.len() == 1)?,
            Err(_) => object.clone(),
        };
        tensor.is_exact_instance(self.tensor_type.bind(object.py())).then_some(tensor)
    }
}
