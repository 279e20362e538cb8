//! Builds and runs graphs of ggml's operations on 32-bit floats.
//!
//! A shape lists its dimensions from the innermost, so a matrix is `[columns, rows]`. If shapes do
//! not fit, ggml aborts the process, so a model's shapes must be checked when it is loaded.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ptr;

use anyhow::{Result, ensure};
use llama_cpp_sys_2 as sys;

use super::Handle;

/// A device with a model's weights on it. Both stay for the life of the process.
pub(crate) struct Runtime {
    backend: sys::ggml_backend_t,
    allocator: sys::ggml_gallocr_t,
}

#[derive(Clone, Copy)]
pub(crate) struct Weight(*mut sys::ggml_tensor);

/// Operations that have not been run yet.
pub(crate) struct Graph {
    context: *mut sys::ggml_context,
    /// These tensors get their row numbers once they have memory.
    inputs: RefCell<Vec<(*mut sys::ggml_tensor, Vec<i32>)>>,
}

/// Its pointer is a weight's, or belongs to the graph that it borrows. Either is valid for `'a`,
/// which is all that ggml asks of an operation's operands.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    raw: *mut sys::ggml_tensor,
    context: *mut sys::ggml_context,
    graph: PhantomData<&'a Graph>,
}

impl Runtime {
    pub(crate) fn new(device: Handle, threads: i32) -> Result<Self> {
        // SAFETY: the device is registered, and takes a null pointer for its default settings.
        let backend = unsafe { sys::ggml_backend_dev_init(device.raw(), ptr::null()) };
        ensure!(!backend.is_null(), "cannot use {}", device.name());
        // SAFETY: the backend is valid, and only the CPU's is given a number of threads.
        let allocator = unsafe {
            if sys::ggml_backend_is_cpu(backend) {
                sys::ggml_backend_cpu_set_n_threads(backend, threads);
            }
            sys::ggml_gallocr_new(sys::ggml_backend_get_default_buffer_type(backend))
        };
        Ok(Self { backend, allocator })
    }

    /// Copies a matrix to the device. A vector is a matrix of one row.
    pub(crate) fn upload(&self, columns: usize, values: &[f32]) -> Result<Weight> {
        assert!(!values.is_empty() && values.len().is_multiple_of(columns));
        let rows = values.len() / columns;
        // SAFETY: the context has room for one tensor, and is never freed. The tensor is written to
        // only once it has a buffer, and has exactly the size of `values`.
        unsafe {
            let context = new_context(sys::ggml_tensor_overhead());
            let tensor =
                sys::ggml_new_tensor_2d(context, sys::GGML_TYPE_F32, columns as i64, rows as i64);
            let buffer = sys::ggml_backend_alloc_ctx_tensors(context, self.backend);
            ensure!(!buffer.is_null(), "the device has no memory left for the weights");
            sys::ggml_backend_tensor_set(tensor, values.as_ptr().cast(), 0, size_of_val(values));
            Ok(Weight(tensor))
        }
    }

    /// Computes the tensor that `build` returns.
    pub(crate) fn run(&mut self, build: impl FnOnce(&Graph) -> Tensor<'_>) -> Result<Vec<f32>> {
        let graph = Graph::new();
        let output = build(&graph).contiguous();
        let mut values = vec![0.0_f32; output.shape().iter().product()];
        // SAFETY: the context has room for the graph. Tensors are written and read only once they
        // have memory, and each buffer has exactly its tensor's size. Inputs and the output are
        // marked, so that their memory is not used for anything else.
        unsafe {
            let nodes = sys::ggml_new_graph_custom(graph.context, MAX_NODES, false);
            sys::ggml_set_output(output.raw);
            sys::ggml_build_forward_expand(nodes, output.raw);
            let is_allocated = sys::ggml_gallocr_alloc_graph(self.allocator, nodes);
            ensure!(is_allocated, "the device has no memory left to run the model");
            for (tensor, rows) in graph.inputs.take() {
                sys::ggml_backend_tensor_set(tensor, rows.as_ptr().cast(), 0, size_of_val(&*rows));
            }
            let status = sys::ggml_backend_graph_compute(self.backend, nodes);
            ensure!(status == sys::GGML_STATUS_SUCCESS, "ggml has failed with status {status}");
            let size = size_of_val(&*values);
            sys::ggml_backend_tensor_get(output.raw, values.as_mut_ptr().cast(), 0, size);
        }
        Ok(values)
    }
}

impl Graph {
    pub(crate) fn weight(&self, weight: Weight) -> Tensor<'_> {
        Tensor { raw: weight.0, context: self.context, graph: PhantomData }
    }

    /// Picks rows of a matrix by their numbers.
    pub(crate) fn rows<'a>(
        &'a self,
        matrix: Tensor<'a>,
        numbers: impl IntoIterator<Item = usize>,
    ) -> Tensor<'a> {
        // A GPU would not notice a number that is out of range.
        let checked = |number| {
            assert!(number < matrix.shape()[1]);
            number as i32
        };
        let numbers: Vec<_> = numbers.into_iter().map(checked).collect();
        // SAFETY: the context and the matrix are valid, and `run` fills the input.
        unsafe {
            let input =
                sys::ggml_new_tensor_1d(self.context, sys::GGML_TYPE_I32, numbers.len() as i64);
            sys::ggml_set_input(input);
            self.inputs.borrow_mut().push((input, numbers));
            Tensor { raw: sys::ggml_get_rows(self.context, matrix.raw, input), ..matrix }
        }
    }

    fn new() -> Self {
        // SAFETY: both only compute a size.
        let size = unsafe {
            MAX_NODES * sys::ggml_tensor_overhead()
                + sys::ggml_graph_overhead_custom(MAX_NODES, false)
        };
        Self { context: new_context(size), inputs: RefCell::default() }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: no tensor outlives the graph that it borrows.
        unsafe { sys::ggml_free(self.context) }
    }
}

/// Adds an operation on `$tensor` to its graph.
macro_rules! apply {
    ($operation:ident, $tensor:expr $(, $argument:expr)*) => {{
        let tensor = $tensor;
        // SAFETY: the operands are valid, as `Tensor` says. ggml checks their shapes, and that a
        // view lies within its source.
        let raw = unsafe { sys::$operation(tensor.context, tensor.raw $(, $argument)*) };
        Tensor { raw, ..tensor }
    }};
}

impl Tensor<'_> {
    pub(crate) fn shape(self) -> [usize; 4] {
        // SAFETY: the tensor is valid.
        unsafe { (*self.raw).ne }.map(|length| length as usize)
    }

    /// `other` is repeated if it is smaller.
    pub(crate) fn plus(self, other: Self) -> Self {
        apply!(ggml_add, self, other.raw)
    }

    pub(crate) fn times(self, other: Self) -> Self {
        apply!(ggml_mul, self, other.raw)
    }

    /// Multiplies each row of `other` with each row of this: `[k, a]` and `[k, b]` give `[a, b]`.
    pub(crate) fn dot(self, other: Self) -> Self {
        apply!(ggml_mul_mat, self, other.raw)
    }

    /// Gives each row a mean of 0 and a variance of 1.
    pub(crate) fn normalize(self, epsilon: f32) -> Self {
        apply!(ggml_norm, self, epsilon)
    }

    pub(crate) fn softmax(self, scale: f32) -> Self {
        apply!(ggml_soft_max_ext, self, ptr::null_mut(), scale, 0.0)
    }

    pub(crate) fn gelu(self) -> Self {
        apply!(ggml_gelu_erf, self)
    }

    pub(crate) fn relu(self) -> Self {
        apply!(ggml_relu, self)
    }

    pub(crate) fn tanh(self) -> Self {
        apply!(ggml_tanh, self)
    }

    pub(crate) fn reshape(self, shape: [usize; 3]) -> Self {
        let [first, second, third] = shape.map(|length| length as i64);
        apply!(ggml_reshape_3d, self, first, second, third)
    }

    /// Moves each dimension to the place that is given for it.
    pub(crate) fn permute(self, [first, second, third]: [i32; 3]) -> Self {
        apply!(ggml_permute, self, first, second, third, 3).contiguous()
    }

    /// Takes `n` columns from each of `n` rows of `2n - 1`, and starts one further left in each.
    /// So column `j` of row `i` is what was column `j - i + n - 1`.
    pub(crate) fn diagonal_band(self) -> Self {
        let [columns, rows, matrices, _] = self.shape();
        assert_eq!(columns, 2 * rows - 1);
        let [row_step, matrix_step, start] =
            [columns - 1, columns * rows, rows - 1].map(|floats| floats * size_of::<f32>());
        let [rows, matrices] = [rows as i64, matrices as i64];
        apply!(ggml_view_3d, self, rows, rows, matrices, row_step, matrix_step, start).contiguous()
    }

    fn contiguous(self) -> Self {
        apply!(ggml_cont, self)
    }
}

/// Makes a context that holds only the descriptions of tensors.
fn new_context(bytes: usize) -> *mut sys::ggml_context {
    let parameters =
        sys::ggml_init_params { mem_size: bytes, mem_buffer: ptr::null_mut(), no_alloc: true };
    // SAFETY: given no buffer, ggml allocates one, and aborts if it cannot.
    unsafe { sys::ggml_init(parameters) }
}

/// This is enough for an encoder of 48 layers.
const MAX_NODES: usize = 4096;
