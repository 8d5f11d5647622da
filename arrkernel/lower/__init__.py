"""What the back ends share: their contract with the runtime, and analyses of optimised IR."""
