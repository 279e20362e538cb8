//! A tensor's data, which comes raw or in typed lists, in one form: that of KServe's binary data.

use bytes::Bytes;

use super::schema::{Contents, Tensor};
use super::{KserveMessage, MessageKind, ProtobufError, assign};

/// Numbers are little-endian, and each string follows its length in four bytes.
pub(super) struct Binary {
    pub(super) datatype: String,
    pub(super) data: Bytes,
}

impl KserveMessage {
    /// Gives each tensor's data.
    pub(super) fn binaries(&self) -> Result<Vec<Binary>, ProtobufError> {
        let binary = |(tensor, slot): (&Tensor, Option<usize>)| {
            let datatype = tensor.datatype.to_ascii_uppercase();
            match (slot, &tensor.contents) {
                (Some(slot), _) => Binary { datatype, data: self.raw()[slot].clone() },
                (None, Some(contents)) if list_count(tensor) > 0 => contents.to_binary(),
                (None, _) => Binary { datatype, data: Bytes::new() },
            }
        };
        Ok(self.inference.tensors.iter().zip(self.raw_slots()?).map(binary).collect())
    }

    /// Gives each tensor a name and, where there is any, new data. Numbers can only be emptied.
    pub(super) fn follow_tensors(
        &mut self,
        edits: Vec<(String, Option<Bytes>)>,
    ) -> Result<(), ProtobufError> {
        let slots = self.raw_slots()?;
        if edits.len() != slots.len() {
            return Err(ProtobufError::Ambiguous);
        }
        let inference = &mut self.inference;
        let raw = match self.kind {
            MessageKind::Request => &mut inference.raw_inputs,
            _ => &mut inference.outputs,
        };
        for ((tensor, slot), (name, data)) in inference.tensors.iter_mut().zip(slots).zip(edits) {
            self.is_changed |= assign(&mut tensor.name, name);
            let Some(data) = data else { continue };
            self.is_changed = true;
            if data.is_empty() {
                tensor.shape = vec![0];
            }
            match slot {
                Some(slot) => raw[slot] = data,
                None => {
                    let strings = split_strings(data)?;
                    tensor.contents = Some(Contents { strings, ..Contents::default() });
                }
            }
        }
        Ok(())
    }

    /// Gives the place of each tensor among the raw contents. It fails for a message that the
    /// server might pair up in another way.
    pub(super) fn raw_slots(&self) -> Result<Vec<Option<usize>>, ProtobufError> {
        let mut used = 0;
        let mut slots = Vec::new();
        for tensor in &self.inference.tensors {
            let is_elsewhere = self.kind == MessageKind::Request
                && tensor.parameters.contains_key("shared_memory_region");
            let is_raw = !self.raw().is_empty() && !is_elsewhere;
            if list_count(tensor) + usize::from(is_raw) > 1 {
                return Err(ProtobufError::Contents);
            }
            slots.push(is_raw.then_some(used));
            used += usize::from(is_raw);
        }
        if used == self.raw().len() { Ok(slots) } else { Err(ProtobufError::Contents) }
    }

    fn raw(&self) -> &[Bytes] {
        match self.kind {
            MessageKind::Request => &self.inference.raw_inputs,
            _ => &self.inference.outputs,
        }
    }
}

impl Contents {
    /// The list that is in use tells the datatype, whatever the tensor claims.
    fn to_binary(&self) -> Binary {
        fn pack<T: Copy, const N: usize>(list: &[T], bytes: fn(T) -> [u8; N]) -> Bytes {
            list.iter().copied().flat_map(bytes).collect()
        }
        let lists = [
            ("BOOL", pack(&self.bools, |flag| [flag.into()])),
            ("INT32", pack(&self.int32, i32::to_le_bytes)),
            ("INT64", pack(&self.int64, i64::to_le_bytes)),
            ("UINT32", pack(&self.uint32, u32::to_le_bytes)),
            ("UINT64", pack(&self.uint64, u64::to_le_bytes)),
            ("FP32", pack(&self.fp32, f32::to_le_bytes)),
            ("FP64", pack(&self.fp64, f64::to_le_bytes)),
            ("BYTES", join_strings(&self.strings)),
        ];
        let (datatype, data) = lists.into_iter().find(|it| !it.1.is_empty()).unwrap_or_default();
        Binary { datatype: datatype.to_owned(), data }
    }
}

pub(super) fn split_strings(mut data: Bytes) -> Result<Vec<Bytes>, ProtobufError> {
    let mut strings = Vec::new();
    while !data.is_empty() {
        let length = data.first_chunk().map(|length| u32::from_le_bytes(*length) as usize);
        let length = length.filter(|&it| it <= data.len() - 4).ok_or(ProtobufError::Contents)?;
        strings.push(data.split_to(4 + length).slice(4..));
    }
    Ok(strings)
}

pub(super) fn join_strings(strings: &[impl AsRef<[u8]>]) -> Bytes {
    let mut data = Vec::new();
    for string in strings.iter().map(AsRef::as_ref) {
        data.extend_from_slice(&(string.len() as u32).to_le_bytes());
        data.extend_from_slice(string);
    }
    data.into()
}

/// How many typed lists a tensor uses.
fn list_count(tensor: &Tensor) -> usize {
    tensor.contents.iter().flat_map(Contents::lengths).filter(|&length| length > 0).count()
}
