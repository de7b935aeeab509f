"""The Triton kernels. Import them only where a card needs them: CPU builds of torch bring no Triton."""
