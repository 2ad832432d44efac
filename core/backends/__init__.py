"""The back ends, which implement a model's operations and sampling for one kind of device."""
