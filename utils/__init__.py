"""What the recipes share. Nothing here imports a recipe."""
