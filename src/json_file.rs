//! A small value that outlives a crash, and whose loss stops nothing: the disk may be full, or hang.

use std::marker::PhantomData;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::files;
use crate::write_queue::WriteQueue;

pub struct JsonFile<T> {
    path: PathBuf,
    queue: WriteQueue,
    value: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> JsonFile<T> {
    pub fn new(path: PathBuf) -> Self {
        Self { queue: WriteQueue::new(path.clone()), path, value: PhantomData }
    }

    pub fn load(&self) -> Option<T> {
        serde_json::from_slice(&files::read(&self.path, files::SMALL).ok()?).ok()
    }

    pub async fn save(&self, value: &T) -> Result<()> {
        let (path, json) = (self.path.clone(), serde_json::to_vec(value)?);
        self.queue.write(move || files::write_atomically(&path, &json, 0o600)).await
    }
}
