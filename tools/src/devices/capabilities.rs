//! `bareverbs devices --caps`

use std::io::{self, Write};

use bareverbs::Device;
use bareverbs::mlx5::devx::Devx;
use bareverbs::mlx5::devx::capability::Page;
use serde_json::{Map, Value};

/// An adapter's capabilities by name, such as `general.log_max_qp`.
pub struct Capabilities(Vec<(String, u64)>);

impl Capabilities {
    /// Asks the firmware. Pages that the adapter lacks are left out.
    pub fn read(device: &Device) -> anyhow::Result<Self> {
        let context =
            device.mlx5().ok_or_else(|| anyhow::anyhow!("only mlx5 devices have firmware to ask"))?;
        let devx = Devx::new(context)?;
        let general = devx.capabilities(Page::GENERAL)?;
        let mut values = Vec::new();
        for page in Page::ALL.into_iter().filter(|page| page.needs.is_none_or(|needed| general.has(needed))) {
            let reply = devx.capabilities(page)?;
            values.extend(page.fields.iter().map(|&field| (field.to_string(), reply.get(field))));
        }
        Ok(Self(values))
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let width = self.0.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        self.0.iter().try_for_each(|(name, value)| writeln!(out, "  {name:<width$}  {value}"))
    }

    pub fn into_json(self) -> Value {
        self.0.into_iter().map(|(name, value)| (name, value.into())).collect::<Map<_, _>>().into()
    }
}
