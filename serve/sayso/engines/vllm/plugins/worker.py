"""Code that runs inside vLLM's worker process."""

from typing import Any


class AdapterAudit:
    """A worker extension: vLLM mixes it into its worker class."""

    model_runner: Any

    def sayso_unapplied_layers(self, adapter_id: int) -> list[str]:
        """Returns the adapter's layers that vLLM loaded but found no module for."""
        manager = self.model_runner.lora_manager._adapter_manager
        return sorted(set(manager.get_adapter(adapter_id).loras) - set(manager.modules))
