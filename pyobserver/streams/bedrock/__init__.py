"""Amazon Bedrock's Converse: its events, and the binary frames that carry them."""
