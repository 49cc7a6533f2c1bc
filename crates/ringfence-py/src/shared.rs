//! Memory that peers read with no copy.

use pyo3::prelude::*;
use ringfence::SharedBuffer;

use crate::error::conclude;

#[pyclass(frozen, module = "ringfence._native")]
pub(crate) struct SharedBytes {
    #[pyo3(get)]
    address: usize,
    _buffer: SharedBuffer<u8>,
}

#[pymethods]
impl SharedBytes {
    #[new]
    fn new(errors: &Bound<'_, PyAny>, bytes: usize) -> PyResult<Self> {
        let mut buffer = conclude(errors, SharedBuffer::<u8>::zeroed(bytes))?;
        Ok(Self { address: buffer.as_mut_ptr().expose_provenance(), _buffer: buffer })
    }
}
