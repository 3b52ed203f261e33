"""What labels become when something hides a part of the image: rectangles, or any pixels."""
