"""The code that runs in the sandbox beside a project's tests. It keeps to Python 3.8, as projects bring their own."""
