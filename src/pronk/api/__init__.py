"""What `import pronk` shows."""
