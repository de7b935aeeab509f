"""Names that earlier releases and DeepSpeed-Chat offered, as thin wrappers. No other part of dschat uses them."""
