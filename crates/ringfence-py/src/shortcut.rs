//! Takes PyTorch's commonest calls from its own arguments straight to the communicator, since
//! each Python frame costs as much as a small collective.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyType};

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

    fn run(
        &self,
        kind: &str,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        opts: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        let Some(mut call) = self.read(kind, input, output, opts) else { return Ok(false) };
        self.handle.get().run(opts.py(), &mut call).map(|_| true)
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
    ) -> Option<Call> {
        let (py, kind) = (opts.py(), kind_named(kind)?);
        let flag = |holder: &Bound<'_, PyAny>, name| holder.getattr(name).ok()?.is_truthy().ok();
        if flag(opts, intern!(py, "asyncOp"))?
            || flag(self.profiler.bind(py), intern!(py, "_is_profiler_enabled"))?
            || opts.getattr(intern!(py, "timeout")).ok()?.ne(&self.unset_timeout).ok()?
        {
            return None;
        }
        let (input, output) = (self.plain(input)?, self.plain(output)?);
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
        Call::of(kind, [&input, &output, op, root, &none], rank, Memory::Host).ok()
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
